"""The demo's fault script."""

from steadfuse.timestamps import SECOND_US
from steadfuse_services.demo.tour import INJECTION_SCRIPT


def test_inconclusive_scripted_faults_outlast_alarm_delay(pump_model):
    alarm_delay_s = (
        pump_model.description.calibration.extended_on_delay_ticks * pump_model.description.period_us / SECOND_US
    )
    inconclusive_faults = [
        fault for fault in INJECTION_SCRIPT if fault.kind not in ("stuck", "intermittent", "dropout", "gain")
    ]
    assert min(fault.seconds for fault in inconclusive_faults) > alarm_delay_s + 5  # 5 s for the detection
