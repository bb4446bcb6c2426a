"""The size and the reason in one sensor's alarm."""

import pytest

from steadfuse.enums import Fault, FlagReason
from steadfuse.simulation import pump
from steadfuse_edge.monitor.alarm_delays import AlarmDelays
from steadfuse_edge.monitor.sensor_alarm import SensorAlarm, SensorDiagnosis
from tests.support.service_harness import START_US


@pytest.mark.parametrize("fault", [Fault.BIAS, Fault.GAIN, Fault.STUCK])
def test_size_of_growing_fault_is_at_least_half_of_actual(pump_model, fault):
    alarm = SensorAlarm(pump_model.description.sensors[0], AlarmDelays.from_period(pump.PUMP_PERIOD_US, 0), None)
    for tick in range(1, 200):
        alarm.step(
            SensorDiagnosis(fault.code, 1, 0, tick, -tick, True, False, 0),
            False,
            START_US + tick * pump.PUMP_PERIOD_US,
            pump.PUMP_PERIOD_US,
        )
    assert -199 <= alarm.alarm.size < -99


def test_alarm_keeps_raising_rule_during_hysteresis(pump_model):
    alarm = SensorAlarm(pump_model.description.sensors[0], AlarmDelays.from_period(pump.PUMP_PERIOD_US, 0), None)

    def run_ticks(tick_count, fault, reason):
        for _ in range(tick_count):
            alarm.step(
                SensorDiagnosis(fault.code, 1, 0, 0, 0, True, False, 0, reason.code),
                False,
                START_US,
                pump.PUMP_PERIOD_US,
            )
        return alarm.alarm.reason

    run_ticks(1, Fault.BIAS, FlagReason.CUSUM)
    assert run_ticks(100, Fault.BIAS, FlagReason.HYSTERESIS) is FlagReason.CUSUM
    assert run_ticks(100, Fault.DROPOUT, FlagReason.TIMEOUT) is FlagReason.TIMEOUT
    assert run_ticks(100, Fault.BIAS, FlagReason.HYSTERESIS) is FlagReason.CUSUM
    assert run_ticks(200, Fault.OK, FlagReason.NONE) is FlagReason.NONE
