import numpy as np
import pandas as pd
import pytest

from steadfuse.errors import SteadfuseError


@pytest.fixture
def read_times(read_content):
    """Return a function that reads a file with the time `cells`, and returns its times as text."""

    def read_times(header, cells, **options):
        rows = "".join(f"{cell};{row % 7}\n" for row, cell in enumerate(cells))
        time = read_content(f"{header};flow\n{rows}", **options)["flow"].time
        return [str(timestamp) for timestamp in pd.to_datetime(time, unit="us")]

    return read_times


@pytest.mark.parametrize(
    ("header", "cell"),
    [
        ("time", "2024-01-15T13:45:30Z"),
        ("time", "2024-01-15T14:45:30.000+01:00"),
        ("time", "2024-01-15 08:45:30 -0500"),
        ("time", "2024-01-15 14:45:30 CET"),
        ("time", "2024/1/15 13:45:30"),
        ("time", "1/15/24 1:45:30 PM"),
        ("time", "15.01.2024, 13:45:30"),
        ("time", "15-Jan-24 13:45:30"),
        ("time", "Mon, 15 Jan 2024 13:45:30 GMT"),
        ("time", "January 15, 2024 1:45:30 pm"),
        ("time", "2024年1月15日 13:45:30"),
        ("time", "20240115T134530Z"),
        ("time", "20240115134530"),
        ("when", "2024-01-15_13-45-30"),
        ("Date Time, GMT-05:00", "01/15/24 08:45:30 AM"),
        ("Date;Time", "15/01/2024;13.45.30"),
        ("Date;Time", "20240115;134530"),
        ("Time;Date", "1:45:30 PM;20240115"),
        ("Date;Time", "2024-01-15 00:00:00;0.573263889"),
        ("year;month;day;hour;minute;second", "2024;1;15;13;45;30"),
        ("t_stamp", "1705326330"),
        ("timestamp", "1705326330000"),
        ("time", "1705326330000000"),
        ("time", "1705326330000000000"),
        ("date", "45306,57326389"),
    ],
)
def test_timestamp_formats_give_same_time(read_times, header, cell):
    assert read_times(header, [cell]) == ["2024-01-15 13:45:30"]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("time", ["0", "1.5"]),
        ("t", ["0", "1,5"]),
        ("ms", ["0", "1500"]),
        ("Time [min]", ["0", "0.025"]),
        ("elapsed_us", ["0", "1500000"]),
        ("time", ["00:00:00", "00:00:01.5"]),
        ("Date;Time;Millitm", ["1970-01-01;00:00:00;0", "1970-01-01;00:00:01;500"]),
    ],
)
def test_elapsed_time_formats_give_same_times(read_times, header, cells):
    assert read_times(header, cells) == ["1970-01-01 00:00:00", "1970-01-01 00:00:01.500000"]


def test_times_of_day_handle_midnight_and_noon(read_times):
    assert read_times("time", ["23:58", "23:59", "0:00"])[-1] == "1970-01-02 00:00:00"
    assert read_times("time", ["1/15/2024 12:05 AM", "1/15/2024 12:05 PM"]) == [
        "2024-01-15 00:05:00",
        "2024-01-15 12:05:00",
    ]
    assert read_times("time", ["15.01.2024 24:00"]) == ["2024-01-16 00:00:00"]


@pytest.mark.parametrize(
    ("header", "cells", "option", "resolving_options", "expected_start"),
    [
        ("time", ["01/02/2024 10:00", "01/02/2024 11:00"], "--date-order", {"date_order": "mdy"}, "2024-01-02 10"),
        ("date", ["01/02/2024", "01/03/2024"], "--date-order", {"date_order": "dmy"}, "2024-02-01 00"),
        ("time", ["45306.5", "45307.5"], "--time-unit", {"time_unit": "excel"}, "2024-01-15 12"),
        ("step", ["5", "6"], "--time-column", {"time_column": ("step",), "time_unit": "h"}, "1970-01-01 05"),
        ("time", ["2024-01-15 10:00"] * 30, "--interval", {"interval": 0.5}, "2024-01-15 10"),
        ("time", [*range(30), *range(30)], "starts again", {"interval": 1}, "1970-01-01 00"),
    ],
)
def test_ambiguous_time_error_names_resolving_option(
    read_times, header, cells, option, resolving_options, expected_start
):
    with pytest.raises(SteadfuseError, match=option):
        read_times(header, cells)
    actual = read_times(header, cells, **resolving_options)
    assert actual[0].startswith(expected_start) and len(actual) == len(cells)


def test_date_order_is_inferred_from_content(read_times):
    assert read_times("time", ["01/02/2024 23:00", "01/02/2024 23:30", "01/03/2024 00:00"])[0] == "2024-01-02 23:00:00"
    assert read_times("time", ["24-01-15 23:00", "24-01-15 23:30", "24-01-16 00:00"])[0] == "2024-01-15 23:00:00"
    cells = ["01/02/2024 10:00;0", "01/02/2024 20:00;10", "02/02/2024 20:00;34"]
    assert read_times("time;uptime", cells)[0] == "2024-02-01 10:00:00"


def test_mixed_date_orders_are_rejected(read_times):
    with pytest.raises(SteadfuseError, match="one order"):
        read_times("date", ["13/01/2024", "14/01/2024", "01/15/2024"])


@pytest.mark.parametrize("interval", ["10min", "h"])
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize(
    ("zone", "start_time"), [("Europe/Rome", "2024-10-26 22:00"), ("America/Denver", "2024-11-03 05:00")]
)
def test_repeated_hour_requires_timezone(read_times, interval, direction, zone, start_time):
    expected = pd.date_range(start_time, periods=30, freq=interval, tz="UTC")
    cells = expected.tz_convert(zone).strftime("%Y-%m-%d %H:%M")[::direction]
    with pytest.raises(SteadfuseError, match="--timezone"):
        read_times("time", cells)
    assert read_times("time", cells, timezone=zone) == list(expected.strftime("%Y-%m-%d %H:%M:%S"))


def test_repeated_hour_is_resolved_for_each_sensor(read_content):
    expected = pd.date_range("2024-10-26 23:00", periods=12, freq="20min", tz="UTC", unit="us")
    rows = [f"{tag},{time:%d.%m.%Y %H:%M},1\n" for tag in "ab" for time in expected.tz_convert("Europe/Berlin")]
    recording = read_content("tag,time,value\n" + "".join(rows), timezone="Europe/Berlin")
    assert [np.array_equal(signal.time, expected.asi8) for signal in recording.values()] == [True, True]


def test_timezone_applies_only_to_naive_times(read_times):
    cells = ["2024-07-01 12:00", "2024-07-01 12:00Z"]
    assert read_times("time", cells, timezone="Europe/Rome") == ["2024-07-01 10:00:00", "2024-07-01 12:00:00"]
    assert read_times("time", cells[:1], timezone="-03:30") == ["2024-07-01 15:30:00"]


@pytest.mark.parametrize(("zone", "cause"), [("Europe/Rome", "does not exist"), ("Mars/Olympus", "neither a zone")])
def test_wrong_timezone_is_rejected(read_times, zone, cause):
    with pytest.raises(SteadfuseError, match=cause):
        read_times("time", ["2024-03-31 02:30"], timezone=zone)


def test_unreadable_time_is_skipped_and_many_are_rejected(read_times):
    cells = [f"2024-01-15 10:{minute:02}" for minute in range(40)]
    assert len(read_times("time", [*cells[:20], "20#4-01", *cells[20:]])) == 40
    with pytest.raises(SteadfuseError, match="5 rows have no readable time, such as '2024-02-31 10:00'"):
        read_times("time", [*cells[:20], *["2024-02-31 10:00"] * 5, *cells[20:]])
