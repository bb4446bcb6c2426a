"""The columns of a result, with one row for each tick. A replayed file and the status topic have the same columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from steadfuse.enums import FAULTS, MODES
from steadfuse.recording import Ints
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.model import ModelDescription
from steadfuse_edge.monitor.severity import SeverityEstimate

ResultColumns = dict[str, NDArray[Any]]
FAULT_NAMES = np.array(FAULTS)
MODE_NAMES = np.array(MODES)


def build_result_columns(
    description: ModelDescription, times_us: Ints, diagnosis: Diagnosis, severity: SeverityEstimate
) -> ResultColumns:
    """Return the columns of `diagnosis` and `severity` by name. Each is (tick, asset), like `times_us`."""
    columns: ResultColumns = {"time": times_us.astype("datetime64[us]")}
    if description.target:
        columns |= {"estimate": diagnosis.estimate, "sigma": diagnosis.sigma}
    by_sensor = {
        "value": diagnosis.value,
        "reading": diagnosis.reading,
        "fault": FAULT_NAMES[diagnosis.fault],
        "fault_code": diagnosis.fault,
        "weight": diagnosis.weight,
    }
    for index, name in enumerate(description.sensor_names):
        columns |= {f"{name}.{suffix}": array[..., index] for suffix, array in by_sensor.items()}
    return columns | {
        "anomaly": diagnosis.anomaly_score.max(axis=-1),
        "severity": severity.severity,
        "mode": MODE_NAMES[severity.mode],
        "mode_code": severity.mode,
    }
