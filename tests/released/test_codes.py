"""Names and numeric codes that users' payloads, graphs and alerts hold. New ones may be appended."""

import pytest

from released import adapters


@pytest.mark.parametrize(
    ("field_name", "names"),
    [
        ("fault", "ok bias gain stuck impulse noise dropout invalid"),
        ("mode", "nominal degraded safe"),
        ("quality", "good uncertain bad"),
        ("state", "normal unacknowledged acknowledged shelved out_of_service learning"),
        ("ne107", "normal maintenance_required out_of_specification function_check failure"),
        ("station", "manual automatic"),
        ("basis", "measured rebuilt too_vague timed_out out_of_range no_data"),
    ],
)
def test_a_named_state_keeps_its_code(field_name, names):
    expected = {name: code for code, name in enumerate(names.split())}
    assert expected.items() <= adapters.get_enum_codes(field_name).items()


def test_the_opcua_statuses_keep_their_names():
    expected = {
        "Good": 0,
        "UncertainSubstituteValue": 0x40910000,
        "UncertainInitialValue": 0x40920000,
        "UncertainSensorNotAccurate": 0x40930000,
        "BadNoCommunication": 0x80310000,
        "BadSensorFailure": 0x808C0000,
        "BadOutOfService": 0x808D0000,
    }
    assert expected.items() <= adapters.get_opcua_codes().items()


def test_the_kind_label_keeps_its_values():
    expected = (
        "Redis failure, backlog, bad message, damaged file, disk failure, dropped message, failed connection, "
        "failed message, flood, flood block, future block, late block, late verdict, leap block, logbook failure, "
        "lost connection, lost parcel, lost recording, old block, rebirth, refused login, refused publish, "
        "refused subscription, shed tick, unknown sensor, unrecorded tick, unusable state, unused source, "
        "wrong password"
    )
    assert not {*expected.split(", ")} - adapters.find_error_kinds()
