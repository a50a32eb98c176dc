"""Progress on a terminal. Library code reports to `track_progress`, which draws only inside `enable_progress`."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

HEARTBEAT_SECONDS = 2
ERASE_LINE = "\r\x1b[K"


class Heartbeat:
    """Shows the elapsed time on the current line of standard error, through the steps that have no bar."""

    def __init__(self) -> None:
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._pause_count, self._is_shown, self._start_time = 0, False, time.monotonic()
        if sys.stderr.isatty():
            threading.Thread(target=self._draw_until_stopped, daemon=True).start()

    def _draw_until_stopped(self) -> None:
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            with self._lock:
                if not (self._pause_count or self._stopped.is_set()):
                    sys.stderr.write(f"{ERASE_LINE}Working, {time.monotonic() - self._start_time:.0f} s\r")
                    sys.stderr.flush()
                    self._is_shown = True

    def change_pause_count(self, change: int) -> None:
        """Erase the line. It stays blank while the count is above 0."""
        with self._lock:
            self._pause_count += change
            if self._is_shown:
                sys.stderr.write(ERASE_LINE)
                sys.stderr.flush()
                self._is_shown = False

    def stop(self) -> None:
        self._stopped.set()
        self.change_pause_count(1)


_HEARTBEAT: ContextVar[Heartbeat | None] = ContextVar("heartbeat", default=None)


@contextmanager
def enable_progress() -> Iterator[None]:
    """Draw bars, and the elapsed time between them, on standard error if it is a terminal."""
    heartbeat = Heartbeat()
    token = _HEARTBEAT.set(heartbeat)
    try:
        yield
    finally:
        _HEARTBEAT.reset(token)
        heartbeat.stop()


@contextmanager
def pause_heartbeat() -> Iterator[None]:
    """Hide the elapsed time while the block writes to the terminal, or waits for clients."""
    heartbeat = _HEARTBEAT.get()
    if heartbeat:
        heartbeat.change_pause_count(1)
    try:
        yield
    finally:
        if heartbeat:
            heartbeat.change_pause_count(-1)


@cache
def _get_console() -> Console:
    """Return the one console, which nested progress bars must share."""
    from rich.console import Console

    return Console(stderr=True)


@contextmanager
def track_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the number of steps just done."""
    if not (_HEARTBEAT.get() and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.progress import Progress, TimeElapsedColumn

    columns = *Progress.get_default_columns(), TimeElapsedColumn()
    progress = Progress(*columns, console=_get_console(), transient=True, redirect_stdout=sys.stdout.isatty())
    with pause_heartbeat(), progress:
        task = progress.add_task(description, total=total)
        yield lambda steps: progress.advance(task, steps)
