"""Measures the time after a fault until the estimate is as accurate as it can be without the faulty sensors."""

from collections import defaultdict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from steadfuse.recording import Bools, Floats
from steadfuse_cloud.verification.simulation.closed_loop import LoopTrajectory, TrialInputs
from steadfuse_cloud.verification.simulation.feedback import FusionFeedback, diagnose_without_sensors

MAX_RMSE_RATIO = 1.1  # relative to the reference run's RMSE
RMSE_WINDOW_TICKS = 10
MIN_RECOVERED_TICKS = 10  # the consecutive windows for which the ratio must hold


def measure_recovery(fusion: FusionFeedback, inputs: TrialInputs, trajectory: LoopTrajectory) -> Floats:
    """Return (3, trial): whether all faulty sensors were isolated, and the ticks to recovery from isolation and onset.

    The reference run has the same frames, but the sensors that are faulty at isolation are absent from the start. A
    trial's time is that of its slowest sensor, and a sensor's time is the median over its faults. A fault that is never
    flagged has an infinite time.
    """
    names = fusion.model.description.sensor_names
    period_us = fusion.model.description.period_us
    is_flagged = fusion.get_history("fault") > 0
    episodes = []
    reference_runs: dict[tuple[int, frozenset[int]], int] = {}  # the index for each trial and set of absent sensors
    for trial, faults in enumerate(inputs.injections):
        intervals = [
            (names.index(fault.sensor), fault.start_us // period_us, fault.end_us // period_us) for fault in faults
        ]
        for sensor, onset_tick, end_tick in intervals:
            flags = is_flagged[onset_tick:end_tick, trial, sensor]
            isolation_tick = onset_tick + int(flags.argmax())
            run = None
            if flags.any():
                absent_sensors = frozenset(index for index, start, end in intervals if start <= isolation_tick < end)
                run = reference_runs.setdefault((trial, absent_sensors), len(reference_runs))
            episodes.append((trial, sensor, onset_tick, isolation_tick, run))
    if reference_runs:
        trials = [trial for trial, _ in reference_runs]
        is_absent = np.array([[sensor in absent for sensor in range(len(names))] for _, absent in reference_runs])
        reference = diagnose_without_sensors(fusion.model, fusion.get_history("frames")[:, trials], is_absent)
        true_value = trajectory.value[:, trials]
        is_recovered = find_recovered_ticks(
            trajectory.estimate[:, trials] - true_value, reference["estimate"] - true_value
        )

    sensor_results = defaultdict(list)
    for trial, sensor, onset_tick, isolation_tick, run in episodes:
        recovered_offsets = np.flatnonzero(run is not None and is_recovered[isolation_tick:, run])
        recovery_ticks = recovered_offsets[0] if len(recovered_offsets) else np.inf
        from_onset_ticks = recovery_ticks + isolation_tick - onset_tick
        sensor_results[trial, sensor].append((run is not None, recovery_ticks, from_onset_ticks))
    results = np.repeat([[1.0], [0], [0]], len(inputs.injections), axis=1)
    for (trial, _), fault_results in sensor_results.items():
        is_isolated, *durations_ticks = np.array(fault_results).T
        results[0, trial] *= is_isolated.any()
        results[1:, trial] = np.maximum(results[1:, trial], np.median(durations_ticks, axis=1))
    return results


def find_recovered_ticks(errors: Floats, reference_errors: Floats) -> Bools:
    """Return (tick, run): whether the RMSE from that tick on is within `MAX_RMSE_RATIO` for `MIN_RECOVERED_TICKS`."""
    mse = sliding_window_view(errors**2, RMSE_WINDOW_TICKS, axis=0).mean(axis=-1)
    reference_mse = sliding_window_view(reference_errors**2, RMSE_WINDOW_TICKS, axis=0).mean(axis=-1)
    return sliding_window_view(mse <= MAX_RMSE_RATIO**2 * reference_mse, MIN_RECOVERED_TICKS, axis=0).all(axis=-1)
