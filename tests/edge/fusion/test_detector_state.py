import numpy as np
from safetensors import numpy as safetensors

from steadfuse_edge.fusion.detector_state import DetectorState
from steadfuse_edge.fusion.engine import FusionEngine
from steadfuse_edge.fusion.features import FEATURE_NAMES


def test_detector_state_shares_arrays_with_stored_form(pump_model):
    arrays = FusionEngine(pump_model).create_state(2)
    round_trip = DetectorState.from_arrays(arrays).to_arrays()
    assert round_trip.keys() == arrays.keys()
    assert all(round_trip[name] is array for name, array in arrays.items())


def test_feature_names_are_unique_and_match_trained_network(pump_model):
    feature_mean = safetensors.load(pump_model.weights)["feature_mean"]
    assert len(set(FEATURE_NAMES)) == len(feature_mean)
    # In training, most ticks have a fresh sample and few have a missing sensor.
    assert feature_mean[FEATURE_NAMES.index("is_fresh")] > np.arcsinh(0.7)
    assert 0 < feature_mean[FEATURE_NAMES.index("is_missing")] < 0.1
