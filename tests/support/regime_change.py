"""A pump that moves to a heavier load and back, played through a broker on the data's own clock."""

import msgpack
import numpy as np

from benchmarks.support.regimes import HEAVY_DEMAND, START_US, USUAL_DEMAND, drop_reference, simulate_regime
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_edge import replay
from tests.support.live_servers import wait_until

RETRAINING_CONFIG = 'assets = ["pump"]\nclock = "data"\n\n[retraining]\nalways_ask = true\n'
STATUS_TOPIC = "steadfuse/pump/status"
ROLLOUT_TOPIC = "steadfuse/_rollout/fusion"
TRAINING_S = 150
EVALUATION_S = 50
SETTLING_S = 20
NEW_NORMAL_INTERVAL = to_datetime(START_US).isoformat(), to_datetime(START_US + TRAINING_S * SECOND_US).isoformat()


class RegimeChangePlayer:
    def __init__(self, device, viewer, training_s=TRAINING_S, evaluation_s=EVALUATION_S):
        self.device = device
        self.viewer = viewer
        self.played_s = 0
        segments = [
            simulate_regime(HEAVY_DEMAND, training_s + evaluation_s, 1),
            simulate_regime(USUAL_DEMAND, evaluation_s + 1, 2, START_US + (training_s + evaluation_s) * SECOND_US),
        ]
        self.recording = {name: segments[0][name].concatenate(segments[1][name]) for name in segments[0]}

    def play_until(self, end_s):
        for second in range(self.played_s, end_s):
            # The temperature comes last, because its sample completes the second.
            for name in ("vibration", "current", "pressure", "temperature"):
                time, value, _ = self.recording[name].slice_time(
                    START_US + second * SECOND_US, START_US + (second + 1) * SECOND_US
                )
                block = {"t": int(time[0]), "dt": pump.PUMP_SENSORS[name].interval_us, "values": value.tolist()}
                self.device.publish(f"steadfuse/pump/sensor/{name}", msgpack.packb(block))
            if second % 5 == 4 or second == end_s - 1:
                wait_until(
                    lambda second=second: len(self.viewer.get_payloads(STATUS_TOPIC)) >= 10 * second, "the statuses"
                )
        self.played_s = end_s

    def measure_errors(self, first_model):
        """Play the rest. For the new and the old regime, return the RMS errors of `first_model` and of the live one."""
        self.play_until(TRAINING_S + 2 * EVALUATION_S + 1)
        original_estimates = replay(first_model, drop_reference(self.recording))["estimate"]
        live_estimates = np.array([status["estimate"] for status in self.viewer.get_json_payloads(STATUS_TOPIC)], float)
        truth = self.recording[pump.REFERENCE_NAME].value
        tick_ranges = [
            slice(10 * (start_s + SETTLING_S), 10 * (start_s + EVALUATION_S))
            for start_s in (TRAINING_S, TRAINING_S + EVALUATION_S)
        ]
        return [
            [
                float(np.sqrt(np.mean((estimates[tick_range] - truth[tick_range]) ** 2)))
                for estimates in (original_estimates, live_estimates)
            ]
            for tick_range in tick_ranges
        ]
