import os
import pty
import subprocess
import sys

SCRIPT = """
import time
from cmae_reid import progress
progress.HEARTBEAT_SECONDS = 0.02
with progress.enable_progress():
    time.sleep(0.3)
    with progress.track_progress("Outer", 1), progress.track_progress("Inner", 1):
        print("result")
"""


def test_terminal_shows_heartbeat_and_bars_while_pipe_gets_only_output():
    terminal, child_end = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], stderr=child_end, env=environment)
    shown = os.read(terminal, 1 << 16)
    os.close(terminal)
    os.close(child_end)
    assert output == b"result\n"
    assert b"Working, " in shown and b"Outer" in shown


def test_pipe_shows_no_progress():
    assert subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True).stderr == b""
