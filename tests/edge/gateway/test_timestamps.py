"""The parsing of devices' timestamps, and the splitting of samples into blocks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from steadfuse.timestamps import SECOND_US, to_datetime, to_microseconds
from steadfuse_edge.gateway.timestamps import parse_device_time, split_into_blocks
from tests.support.service_harness import START_US

NOW_S = START_US // SECOND_US


@pytest.mark.parametrize("digits", [0, 3, 6, 9])
def test_unix_time_is_parsed_in_any_unit(digits):
    assert (
        parse_device_time(NOW_S * 10**digits, None, 0)
        == parse_device_time(str(NOW_S * 10**digits), None, 0)
        == START_US
    )


def test_repeated_hour_resolves_to_current_pass():
    first_pass_us = to_microseconds(to_datetime(0).replace(2026, 10, 25, 0, 30))
    for now_us in (first_pass_us, first_pass_us + 3600 * SECOND_US):
        assert parse_device_time("2026-10-25T02:30:00", "Europe/Berlin", now_us + SECOND_US) == now_us


@given(
    st.lists(st.integers(1, 5), min_size=1) | st.floats(1, 2000, allow_subnormal=False).map(lambda step: [step] * 300)
)
def test_split_into_blocks_keeps_every_time(steps):
    times = (START_US + np.cumsum(steps).round().astype(int)).tolist()
    times = sorted(set(times))
    assert np.concatenate([block.to_signal().time for block in split_into_blocks(times, times)]).tolist() == times
