"""Attributes one flag to the network's inputs, and measures its fault score with each sensor ablated."""

from typing import NamedTuple

import numpy as np

from steadfuse.enums import Fault
from steadfuse.recording import Bools, Floats
from steadfuse_cloud.explanation.probe import NetworkInputs, NetworkProbe, ProbeResult
from steadfuse_edge.asset_state import State, take_rows
from steadfuse_edge.fusion.diagnosis import Diagnosis, concatenate_ticks
from steadfuse_edge.fusion.engine import FusionEngine
from steadfuse_edge.fusion.network import NetworkOutput, NetworkRunner
from steadfuse_edge.model import Model
from steadfuse_edge.preprocess.frames import INVALID

PRE_FLAG_TICKS = 64
POST_FLAG_TICKS = 15  # from a flag until an alarm would be raised


class Attribution(NamedTuple):
    onset_index: int  # index of the flag's first tick in the arrays
    probe_result: ProbeResult
    weights: Floats  # (tick, sensor)
    fault_score: float  # from 0 to 1: the maximum over the sensors that were healthy before
    ablated_scores: Floats  # (sensor): `fault_score` with that sensor's samples removed from these ticks

    @property
    def saliency_fractions(self) -> Floats:
        """Each sensor's fraction of the positive saliency."""
        totals = self.probe_result.saliency.sum(axis=0).clip(min=0)
        return totals / (totals.sum() or 1)

    @property
    def most_salient_sensor(self) -> int:
        """The index of the sensor with the largest total saliency."""
        return int(self.probe_result.saliency.sum(axis=0).argmax())

    @property
    def most_attended_sensor(self) -> int:
        """The index of the sensor whose attention has changed most since before the flag."""
        attention = self.probe_result.attention
        return int(
            np.abs(
                attention[self.onset_index :].mean(axis=0) - attention[: self.onset_index // 2 + 1].mean(axis=0)
            ).argmax()
        )

    @property
    def score_drops(self) -> tuple[float, Floats]:
        """The drop in `fault_score` without the most salient sensor, and without each of the others."""
        drops = self.fault_score - self.ablated_scores
        return float(drops[self.most_salient_sensor]), np.delete(drops, self.most_salient_sensor)

    @property
    def is_faithful(self) -> bool:
        salient_drop, other_drops = self.score_drops
        return bool((salient_drop > other_drops).all())


class RecordingNetworkRunner(NetworkRunner):
    """A `NetworkRunner` that records its inputs."""

    def __init__(self, graph: bytes) -> None:
        super().__init__(graph)
        self.calls: list[NetworkInputs] = []

    def step(self, features: Floats, context: Floats, recurrent_state: Floats) -> NetworkOutput:
        self.calls.append(NetworkInputs(features, context, recurrent_state[: 0 if self.calls else None]))
        return super().step(features, context, recurrent_state)


class Attributor:
    def __init__(self, model: Model) -> None:
        self.probe = NetworkProbe(model)
        self.engine = FusionEngine(model)
        self.recording_engine = FusionEngine(model)
        self.recording_runner = RecordingNetworkRunner(model.graph)
        self.recording_engine.network = self.recording_runner
        self.is_monitored = np.array([not sensor.is_input for sensor in model.description.sensors])

    def attribute_flag(self, state: State, frames: Floats, onset_index: int) -> Attribution:
        """Explain the flag that rises at `onset_index` of `frames`. `state` is the engine's state before `frames`."""
        diagnosis, inputs = self._record_network_inputs(state, frames)
        target_rows = slice(onset_index, None)
        previous_codes = diagnosis.fault[onset_index - 1, 0] if onset_index else state["fault"][0]
        is_suspect = self.is_monitored & ((previous_codes == 0) | (diagnosis.fault[onset_index, 0] != previous_codes))
        sensor_count = len(is_suspect)
        ablated_frames = frames.repeat(sensor_count, axis=1)
        ablated_frames[:, np.arange(sensor_count), np.arange(sensor_count), INVALID] = 1
        ablated_diagnosis = self.engine.step(take_rows(state, [0] * sensor_count), ablated_frames)[0]
        return Attribution(
            onset_index,
            self.probe.compute_attribution(inputs, target_rows, is_suspect),
            diagnosis.weight[:, 0],
            _compute_fault_score(diagnosis, target_rows, is_suspect).item(),
            _compute_fault_score(ablated_diagnosis, target_rows, is_suspect),
        )

    def _record_network_inputs(self, state: State, frames: Floats) -> tuple[Diagnosis, NetworkInputs]:
        """Run the engine tick by tick, since it may evaluate the network more than once on a longer range of ticks."""
        self.recording_runner.calls.clear()
        diagnoses = []
        for frame in frames:
            diagnosis, state = self.recording_engine.step(state, frame[None])
            diagnoses.append(diagnosis)
        return concatenate_ticks(diagnoses), NetworkInputs(
            *map(np.concatenate, zip(*self.recording_runner.calls, strict=True))
        )


def _compute_fault_score(diagnosis: Diagnosis, target_rows: slice, is_suspect: Bools) -> Floats:
    """Return each asset's highest confidence among the suspects, averaged over `target_rows`."""
    has_data = diagnosis.fault[target_rows] < Fault.DROPOUT.code
    return (diagnosis.confidence[target_rows] * has_data * is_suspect).max(axis=-1).mean(axis=0)
