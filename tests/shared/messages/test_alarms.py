"""The fields that an alarm derives for other standards."""

import pytest

from steadfuse.messages.alarms import Alarm


@pytest.mark.parametrize(
    ("fields", "ne107", "opcua"),
    [
        ({"fault": "ok", "quality": "good"}, "normal", 0),
        ({"fault": "ok", "quality": "uncertain"}, "normal", 0x40920000),
        ({"fault": "ok", "quality": "uncertain", "confidence": 0.9}, "out_of_specification", 0x40930000),
        ({"fault": "bias", "quality": "uncertain"}, "out_of_specification", 0x40910000),
        ({"fault": "stuck", "quality": "bad"}, "failure", 0x808C0000),
        ({"fault": "dropout", "quality": "bad"}, "failure", 0x80310000),
        ({"fault": "ok", "quality": "bad", "state": "out_of_service"}, "function_check", 0x808D0000),
    ],
)
def test_alarm_maps_to_ne107_and_opcua(fields, ne107, opcua):
    dumped = Alarm(sensor="flow", **fields).model_dump()
    assert (dumped["ne107"], dumped["opcua_code"], dumped["opcua_code"] >> 30) == (ne107, opcua, dumped["quality_code"])
