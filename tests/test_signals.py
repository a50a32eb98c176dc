import signal
import subprocess
import sys

import pytest

# The main thread blocks in a join on a worker that never ends, as it does while a pool runs native code.
SCRIPT = """
import signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
from cmae_reid.cli.signals import handle_termination_signals

signal.signal(signal.SIGINT, signal.default_int_handler)
with handle_termination_signals(), ThreadPoolExecutor() as pool:
    future = pool.submit(threading.Event().wait)
    try:
        print("started", flush=True)
        future.result()
    finally:
        print("cleaned up", flush=True)
"""


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_termination_signal_runs_cleanup_and_exits_despite_blocked_worker(signal_number):
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "started\n"
            process.send_signal(signal_number)
            assert process.communicate(timeout=30)[0] == "cleaned up\n"
            assert process.returncode == 128 + signal_number
        finally:
            process.kill()
