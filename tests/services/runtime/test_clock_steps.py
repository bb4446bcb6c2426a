import pytest

from steadfuse.timestamps import SECOND_US
from steadfuse_services.runtime.clock_steps import ClockStepDetector


class FakeClocks:
    def __init__(self):
        self.monotonic_us = 0
        self.difference_us = 1_800_000_000 * SECOND_US
        self.preemptions_us = []

    def read_wall_ns(self):
        self.monotonic_us += self.preemptions_us.pop() if self.preemptions_us else 1
        return 1000 * (self.monotonic_us + self.difference_us)

    def read_monotonic_ns(self):
        return 1000 * self.monotonic_us


@pytest.mark.parametrize("step_us", [5000, -5000, 10 * SECOND_US, -3600 * SECOND_US])
def test_clock_step_is_reported_once(step_us):
    clocks = FakeClocks()
    detector = ClockStepDetector(clocks.read_wall_ns, clocks.read_monotonic_ns)
    clocks.monotonic_us += 60 * SECOND_US
    assert detector.detect_step_us() == 0
    clocks.difference_us += step_us
    assert [detector.detect_step_us(), detector.detect_step_us()] == [step_us, 0]


@pytest.mark.parametrize("preemption_count", [1, 7])
def test_preemption_between_reads_is_not_a_clock_step(preemption_count):
    clocks = FakeClocks()
    detector = ClockStepDetector(clocks.read_wall_ns, clocks.read_monotonic_ns)
    clocks.preemptions_us = [SECOND_US] * preemption_count
    assert [detector.detect_step_us() for _ in range(3)] == [0, 0, 0]
