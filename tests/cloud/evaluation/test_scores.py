import numpy as np
import pytest

from steadfuse.enums import Fault
from steadfuse.simulation.fault_injection import BiasFault, FaultInjection
from steadfuse_cloud.evaluation.scores import DetectionScores
from steadfuse_cloud.evaluation.trial_generator import FaultTrial


def test_roc_curve_ignores_initial_dropout():
    codes = np.zeros((100, 1, 1), int)
    confidence = np.zeros((100, 1, 1))
    codes[:10] = Fault.DROPOUT.code
    confidence[:10] = 1
    codes[50:] = Fault.BIAS.code
    confidence[50:] = 0.9
    scores = DetectionScores(
        [FaultTrial("bias", 0, [FaultInjection("a", Fault.BIAS, 49, 99, BiasFault(1))])], ["a"], 1, codes
    )
    assert scores.compute_roc(Fault.BIAS, confidence)[-1] == 1


def test_confusion_matrix_and_macro_f1_count_misses_and_false_flags():
    trials = [FaultTrial("bias", 0, [FaultInjection("a", Fault.BIAS, 49, 99, BiasFault(1))])] * 2
    codes = np.zeros((100, 2, 1), int)
    codes[50:, 0] = Fault.BIAS.code
    codes[10:20, 1] = Fault.GAIN.code
    scores = DetectionScores(trials, ["a"], 1, codes)
    expected = np.zeros((Fault.DROPOUT.code,) * 2, int)
    expected[Fault.BIAS.code, [Fault.BIAS.code, Fault.OK.code]] = 1
    expected[Fault.OK.code, Fault.GAIN.code] = 1
    np.testing.assert_array_equal(scores.compute_confusion_matrix(), expected)
    assert scores.compute_macro_f1() == pytest.approx(2 / 3 / 4)


def test_scores_are_zero_without_faults_and_flags():
    scores = DetectionScores([FaultTrial("healthy", 0, [])], ["a"], 1, np.zeros((100, 1, 1), int))
    assert not scores.compute_confusion_matrix().any()
    assert scores.compute_macro_f1() == 0
