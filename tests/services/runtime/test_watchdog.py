import subprocess
import sys

HANGING_SCRIPT = """
import sys, time, pathlib
from steadfuse_services.runtime import watchdog
watchdog.WATCHDOG_TIMEOUT_S = 2
watchdog.Watchdog(pathlib.Path(sys.argv[1]))(True)
def stuck_here(): time.sleep(100)
stuck_here()
"""


def test_watchdog_ends_hung_process_with_traceback(tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", HANGING_SCRIPT, tmp_path / "heartbeat"], capture_output=True, text=True
    )
    assert result.returncode == 1 and "stuck_here" in result.stderr
    assert (tmp_path / "heartbeat").exists()
