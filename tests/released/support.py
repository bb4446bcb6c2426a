"""Paths and helpers that use nothing of the product."""

import shutil
import time
from pathlib import Path

DATA = Path(__file__).with_name("data")
MODEL_ID = "f8131c4ab1a7"
RETRAINED_ID = "2b9ca53deb99"
REJECTED_ID = "70f8607aea97"
ASSETS = ["pump", "line/2.b"]
START_US = 1_773_480_600_000_000  # 2026-03-14 09:30 UTC


def copy_state(directory):
    """Return a writable copy of the released state directory."""
    state_directory = shutil.copytree(DATA / "state", directory / "state")
    shutil.copytree(DATA / "model", state_directory / "store" / MODEL_ID / MODEL_ID)
    return state_directory


def wait_until(get_value, description, timeout_s=90):
    """Return the first true result of `get_value`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := get_value()):
        assert time.monotonic() < deadline_s, f"timed out after {timeout_s} s waiting for {description}"
        time.sleep(0.05)
    return value


def assert_fields(message, **expected):
    actual = {name: message[name] for name in expected}
    assert actual == expected, f"{actual} != {expected}"
