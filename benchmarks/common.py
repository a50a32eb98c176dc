"""What the benchmarks share: the data, timing, and printing Markdown tables."""

import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil

warnings.filterwarnings("ignore", "Cython evaluation")

SHARED = Path(os.environ.get("CMAE_REID_TEST_DATA", Path(__file__).parents[2] / "shared")).resolve()
ROOT = SHARED / "data"
OSNET = SHARED / "models" / "osnet_x0_25_msmt17.pth"
BACKBONES = {
    "OSNet, MSMT17": OSNET,
    "OSNet, Market": SHARED / "models" / "osnet_x0_25_market1501.pth",
    "omz-0277": SHARED / "models" / "person-reidentification-retail-0277.xml",
}
YUNET = SHARED / "models" / "face_detection_yunet_2023mar.onnx"
SEEDS = (11, 12, 13)  # None was used to develop anything.
COMMAND = [sys.executable, "-m", "cmae_reid"]
_scratch = tempfile.TemporaryDirectory()
SCRATCH = Path(_scratch.name)


@cache
def load_cuhk03() -> SimpleNamespace:
    directory = ROOT / "cuhk03_embeddings"
    names = "high", "low_mixed", "low_x8"
    features = {name: np.load(directory / f"{name}.npz")["features"].astype(np.float32) for name in names}
    return SimpleNamespace(**features, **np.load(directory / "labels.npz"))


def measure_seconds(
    job: Callable[[], object], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The best of several runs."""
    times = []
    for _ in range(repeats):
        start = clock()
        job()
        times.append(clock() - start)
    return min(times)


def measure_cost(job: Callable[[], object]) -> tuple[float, float]:
    """Seconds, and the most megabytes by which the process grew, sampled every 5 ms."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch_memory() -> None:
        while not done.wait(0.005):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch_memory, daemon=True).start()
    seconds = measure_seconds(job, 1)
    done.set()
    return seconds, (max(sizes) - sizes[0]) / 1e6


def run_process(*command: object) -> float:
    """Run with an empty descriptor cache, and return the peak memory in GB."""
    with tempfile.TemporaryDirectory() as empty:
        child = psutil.Popen(
            list(map(str, command)), env=os.environ | {"CMAE_REID_CACHE": empty}, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss / 1e6


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print("|" + "---|" * len(names))


def main(*parts: Callable[[], None], arguments: Sequence[str] = sys.argv[1:]) -> None:
    """Run the parts named on the command line, or all of them."""
    named = {part.__name__: part for part in parts}
    if unknown := set(arguments) - named.keys():
        sys.exit(f"There is no part {unknown.pop()}. Choose from: {', '.join(named)}.")
    for name in arguments or named:
        named[name]()
