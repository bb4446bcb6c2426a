import pytest

from steadfuse.enums import AlarmState, Fault, Mode
from steadfuse.messages.alarms import OperatorAction
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_edge.monitor.annunciator import Annunciator
from steadfuse_edge.monitor.sensor_alarm import MaintenanceState, SensorDiagnosis
from steadfuse_edge.preprocess.sensor_spec import SensorSpec

START_US = 1_800_000_000 * SECOND_US
HOUR_US = 3600 * SECOND_US
HEALTHY = [SensorDiagnosis(Fault.OK.code, 0, 1, 1, 0, False, False, 0)] * 2


def create_annunciator(now_us):
    sensors = [
        SensorSpec(name=name, interval_us=SECOND_US, is_regular=True, dropout_timeout_us=SECOND_US)
        for name in ("flow", "level")
    ]
    annunciator = Annunciator("pump", sensors, SECOND_US, "model", None)
    annunciator.step(now_us, HEALTHY, Mode.NOMINAL)
    return annunciator


@pytest.mark.parametrize("step_us", [2 * HOUR_US, -2 * HOUR_US, -START_US])
@pytest.mark.parametrize("shelving_s", [3600, 30 * 86400])
def test_clock_step_keeps_remaining_shelving_time(step_us, shelving_s):
    annunciator = create_annunciator(START_US)
    annunciator.apply_action(OperatorAction(action="shelve", sensor="flow", seconds=shelving_s), START_US)
    expiry_us = START_US + step_us + shelving_s * SECOND_US

    (alarm,) = annunciator.handle_clock_step(step_us, START_US + step_us)
    assert (alarm.sensor, alarm.shelved_until) == ("flow", to_datetime(expiry_us))
    annunciator.step(expiry_us - SECOND_US, HEALTHY, Mode.NOMINAL)
    assert annunciator.sensor_alarms["flow"].alarm.state is AlarmState.SHELVED
    annunciator.step(expiry_us, HEALTHY, Mode.NOMINAL)
    assert annunciator.sensor_alarms["flow"].alarm.state is AlarmState.NORMAL


def test_clock_step_keeps_expiry_restored_before_clock_was_set():
    annunciator = create_annunciator(0)
    shelving = MaintenanceState(state="shelved", shelved_until_us=START_US + HOUR_US)
    annunciator.restore_maintenance_states({"flow": shelving}, 0)
    assert annunciator.handle_clock_step(START_US, START_US) == []
    assert annunciator.sensor_alarms["flow"].alarm.shelved_until == to_datetime(START_US + HOUR_US)


def test_clock_step_without_shelved_alarm_publishes_nothing():
    assert create_annunciator(START_US).handle_clock_step(HOUR_US, START_US + HOUR_US) == []
