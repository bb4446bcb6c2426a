"""Apply maintenance states to fusion: exclude a sensor that is out of service, and subtract a replacement's offset.

The monitor owns those states, and publishes them in each sensor's alarm. Fusion only reads them.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from steadfuse.enums import AlarmState
from steadfuse.messages.alarms import Alarm
from steadfuse.recording import Floats
from steadfuse_edge.asset_state import State
from steadfuse_edge.fusion.detector_state import DetectorState
from steadfuse_edge.fusion.diagnosis import Diagnosis
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import FLAT_S, INVALID, LEVEL, MEAN, ROUGHNESS, SPREAD, TREND, detect_data_loss


class SensorMaintenance:
    def __init__(self, model: Model) -> None:
        self.sensors = model.description.sensors
        self.target = model.description.target
        self.sensor_indexes = {sensor.name: index for index, sensor in enumerate(self.sensors)}
        # The frame that replaces an excluded sensor's, so that maintenance work leaves no trace in the statistics.
        self.neutral_frame = model.tables.centre.copy()
        self.neutral_frame[:, SPREAD : ROUGHNESS + 1] = model.tables.scale[:, SPREAD : ROUGHNESS + 1]
        self.is_reconstructable = model.tables.is_predictable[:, -1]
        self._alarms: dict[str, dict[int, Alarm]] = {}  # by asset and sensor index; only withdrawn or offset sensors

    def update_alarm(self, asset: str, alarm: Alarm) -> None:
        if (index := self.sensor_indexes.get(alarm.sensor)) is not None:
            alarms = self._alarms.pop(asset, {}) | {index: alarm}
            if active_alarms := {
                index: alarm for index, alarm in alarms.items() if alarm.is_in_maintenance or alarm.offset
            }:
                self._alarms[asset] = active_alarms

    def clear_latched_faults(self, assets: Sequence[str], state: State) -> None:
        """Clear the latched faults of withdrawn sensors in `state`. A latch survives a dropout, but not maintenance."""
        for row, index, alarm in self._iterate_alarms(assets):
            DetectorState.from_arrays(state).latch.latched_fault[row, index] *= not alarm.is_in_maintenance

    def adjust_frames(self, assets: Sequence[str], frames: Floats) -> Floats:
        """Return `frames` (tick, asset, sensor, column) with offsets subtracted and excluded sensors marked invalid."""
        frames = frames.copy() if self._alarms else frames
        for row, index, alarm in self._iterate_alarms(assets):
            # An oscillating sensor's offset is in its mean, and does not change its amplitude.
            frames[:, row, index, [MEAN] if self.sensors[index].is_oscillating else [LEVEL, MEAN]] -= alarm.offset
            if self._is_excluded(index, alarm):
                frames[:, row, index, TREND : FLAT_S + 1] = self.neutral_frame[index, TREND : FLAT_S + 1]
                frames[:, row, index, INVALID] = 1
        return frames

    def adjust_diagnosis(self, assets: Sequence[str], frames: Floats, diagnosis: Diagnosis) -> Diagnosis:
        """Return `diagnosis` in the values of the sensors that are installed now, given the unadjusted `frames`."""
        if not (alarms := list(self._iterate_alarms(assets))):
            return diagnosis
        diagnosis = Diagnosis(*(array.copy() for array in diagnosis))
        is_required = np.ones(diagnosis.value.shape[1:], bool)
        for row, index, alarm in alarms:
            selection = (slice(None), row, index)
            sensor = self.sensors[index]
            diagnosis.reading[selection] = np.where(
                detect_data_loss(frames[selection], np.array(sensor.dropout_timeout_us)),
                np.nan,
                frames[selection][:, LEVEL],
            )
            if not sensor.is_oscillating:
                diagnosis.value[selection] += alarm.offset
                if self.target and self.target.name == sensor.name:
                    diagnosis.estimate[:, row] += alarm.offset
            if self._is_excluded(index, alarm):
                is_required[row, index] = False
                diagnosis.confidence[selection] = 0
            if alarm.is_in_maintenance and sensor.is_oscillating:
                diagnosis.deviation[selection] = frames[selection][:, MEAN] - self.neutral_frame[index, MEAN]
            elif alarm.is_in_maintenance:
                diagnosis.deviation[selection] = diagnosis.reading[selection] - diagnosis.value[selection]
        if self.target is None:
            has_required_values = ~(np.isnan(diagnosis.value) & is_required).any(axis=-1)
            diagnosis.is_reliable[:] |= has_required_values & ~is_required.all(axis=-1)
        return diagnosis

    def _iterate_alarms(self, assets: Sequence[str]) -> Iterator[tuple[int, int, Alarm]]:
        for row, asset in enumerate(assets if self._alarms else ()):
            for index, alarm in self._alarms.get(asset, {}).items():
                yield row, index, alarm

    def _is_excluded(self, index: int, alarm: Alarm) -> bool:
        """Return whether fusion excludes the sensor. A replacement without predictors learns no offset, and is used."""
        return alarm.state is AlarmState.OUT_OF_SERVICE or (alarm.is_in_maintenance and self.is_reconstructable[index])
