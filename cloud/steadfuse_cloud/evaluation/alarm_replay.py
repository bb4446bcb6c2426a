"""Replays a diagnosis through the annunciator, to get the alarms that an operator would have received."""

import numpy as np

from steadfuse.enums import Fault, Mode
from steadfuse.messages.alarms import Event
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.model import Model
from steadfuse_edge.monitor.annunciator import Annunciator
from steadfuse_edge.monitor.sensor_alarm import get_sensor_diagnoses
from steadfuse_edge.running_statistics import count_run_lengths


def replay_alarms(model: Model, diagnosis: Diagnosis) -> list[Event]:
    """Return each asset's sensor alarms and process anomalies. Dropouts are omitted, since they are no false alarms."""
    description = model.description
    events = []
    for asset in range(diagnosis.fault.shape[1]):
        annunciator = Annunciator("asset", description.sensors, description.period_us, "", None)
        annunciator.set_model("", None, description.calibration.extended_on_delay_ticks)
        is_nominal = ~((diagnosis.fault[:, asset] > 0) | (diagnosis.anomaly_score[:, asset] >= 1)).any(axis=-1)
        # Once every delay has expired, a nominal tick changes no state.
        for tick in np.flatnonzero(
            count_run_lengths(is_nominal, np.array(0)) <= annunciator.delays.off_ticks + 1
        ).tolist():
            notices = annunciator.step(
                tick * description.period_us, get_sensor_diagnoses(diagnosis, tick, asset), Mode.NOMINAL
            )
            events += [notice for notice in notices if isinstance(notice, Event)]
    return [event for event in events if event.kind in ("raise", "upset") and event.state != Fault.DROPOUT]
