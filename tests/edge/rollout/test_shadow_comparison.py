"""The comparison of a newer model's diagnoses with an older model's."""

import numpy as np
import pytest

from steadfuse_edge.fusion.diagnosis import create_dropout_diagnosis
from steadfuse_edge.rollout.shadow_comparison import COLD_START_TICKS, ShadowComparison

TICK_COUNT = COLD_START_TICKS + 65


@pytest.mark.parametrize(
    ("field_name", "abnormal_value", "expected_text"),
    [("fault", 1, "flagged"), ("anomaly_score", 1.0, "process anomaly"), ("is_reliable", False, "unreliable")],
)
def test_mismatch_counts_only_where_older_model_is_healthy(pump_model, field_name, abnormal_value, expected_text):
    dropout = create_dropout_diagnosis(TICK_COUNT, 4, 4)
    healthy = dropout._replace(
        fault=0 * dropout.fault, estimate=np.zeros((TICK_COUNT, 4)), is_reliable=~dropout.is_reliable
    )

    def find_reason(older, abnormal_asset_count):
        comparison = ShadowComparison(pump_model.description, 4)
        values = getattr(healthy, field_name).copy()
        values[:, :abnormal_asset_count] = abnormal_value
        comparison.compare_diagnoses(range(4), older, healthy._replace(**{field_name: values}))
        return comparison.find_rejection_reason()

    assert expected_text in find_reason(healthy, 4)
    assert find_reason(healthy, 1) is None  # The newer model may be right about one asset.
    assert find_reason(healthy._replace(anomaly_score=healthy.anomaly_score + 1), 4) is None
