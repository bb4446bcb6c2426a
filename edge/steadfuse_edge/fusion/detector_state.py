"""The state of all of the detector's stages, and the names under which its arrays are stored."""

from typing import Any, NamedTuple

from steadfuse_edge.asset_state import State
from steadfuse_edge.fusion.decision import DecisionState
from steadfuse_edge.fusion.fault_latch import LatchState
from steadfuse_edge.fusion.features import FeatureState
from steadfuse_edge.fusion.gain_detector import GainState
from steadfuse_edge.fusion.network import NetworkState
from steadfuse_edge.fusion.process_anomaly import AnomalyState
from steadfuse_edge.fusion.residuals import ResidualState
from steadfuse_edge.fusion.signature_checks import SignatureState

# From each stage's fields to the array names in Redis. Those names are a stored format: never change one.
STORED_NAMES: dict[Any, dict[str, str]] = {
    ResidualState: {
        "age_ticks": "ticks",
        "lags": "lags",
        "predicted_lags": "implied_lags",
        "held_residuals": "residuals",
        "mean_residuals": "means",
        "was_trusted": "believed",
    },
    FeatureState: {"running_means": "series", "last_tick": "last"},
    NetworkState: {"recurrent_state": "memory"},
    GainState: {
        "mean_level": "audit_level",
        "mean_log_ratios": "audit_evidence",
        "over_threshold_ticks": "audit_lasted",
        "is_confirmed": "audit_stands",
    },
    AnomalyState: {"has_common_cause": "common_cause", "unsuspected_ticks": "unsuspected"},
    SignatureState: {"signature_age_ticks": "since_sign"},
    DecisionState: {"cusum": "persisted"},
    LatchState: {
        "fault": "fault",
        "latched_fault": "charge",
        "healthy_ticks": "calm",
        "flag_age_ticks": "accused_for",
        "kind_votes": "votes",
    },
}
# The stored names of the arrays that stay valid through an outage.
PERSISTENT_NAMES = (
    STORED_NAMES[GainState]["mean_log_ratios"],
    STORED_NAMES[GainState]["is_confirmed"],
    STORED_NAMES[AnomalyState]["has_common_cause"],
    STORED_NAMES[AnomalyState]["unsuspected_ticks"],
    STORED_NAMES[LatchState]["latched_fault"],
    STORED_NAMES[LatchState]["flag_age_ticks"],
)


class DetectorState(NamedTuple):
    """Every array has one row for each asset."""

    residuals: ResidualState
    features: FeatureState
    network: NetworkState
    gain: GainState
    anomaly: AnomalyState
    signatures: SignatureState
    decision: DecisionState
    latch: LatchState

    @classmethod
    def from_arrays(cls, arrays: State) -> "DetectorState":
        """Return a typed view of `arrays`, which is keyed by stored name. No array is copied."""
        return cls(*[stage(*map(arrays.__getitem__, names)) for stage, names in _NAMES_BY_STAGE])

    def to_arrays(self) -> State:
        """Return the arrays by stored name, which is the form whose rows services take, put and save."""
        return dict(zip(_ALL_NAMES, [array for stage in self for array in stage], strict=True))


_NAMES_BY_STAGE = [
    (stage, [STORED_NAMES[stage][field] for field in stage._fields]) for stage in DetectorState.__annotations__.values()
]
_ALL_NAMES = [name for _, names in _NAMES_BY_STAGE for name in names]
