"""Prompt termination on Ctrl-C and SIGTERM."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

CLEANUP_TIMEOUT_SECONDS = 0.7  # Process teardown with torch loaded can take another second.


@contextmanager
def handle_termination_signals() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt as Ctrl-C does, and exit within a timeout after either signal.

    The exception lets `finally` blocks delete partial output. It is delayed while the main thread is in native code
    or waits for worker threads, so a watchdog thread, which the C-level signal handler wakes, enforces the timeout.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_run_watchdog, args=(receiver,), daemon=True).start()
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    previous_descriptor = signal.set_wakeup_fd(sender.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        signal.signal(signal.SIGTERM, previous_handler)
        sender.close()


def _run_watchdog(receiver: socket.socket) -> None:
    with receiver:
        while received := receiver.recv(1):
            signal_number = received[0]
            if signal_number in (signal.SIGINT, signal.SIGTERM):
                time.sleep(CLEANUP_TIMEOUT_SECONDS)
                os._exit(128 + signal_number)
