"""Running one job over many batches, on local cores or on a Dask cluster."""

import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from threadpoolctl import threadpool_limits

from cmae_reid.arrays import enable_memory_reuse
from cmae_reid.dask_cluster import open_cluster_pool
from cmae_reid.progress import track_progress

BATCH_SIZE, GPU_BATCH_SIZE = 24, 256
THREAD_NAME_PREFIX = "cmae_reid worker"


def _is_worker_thread() -> bool:
    """Return whether this thread belongs to a pool. Nested jobs run serially, because the other cores are busy."""
    return threading.current_thread().name.startswith(THREAD_NAME_PREFIX)


@contextmanager
def _open_thread_pool(worker_count: int) -> Iterator[Executor]:
    """Yield a pool that shares the cores with BLAS. The jobs release the GIL, so threads scale and share one model."""
    pool = ThreadPoolExecutor(worker_count, thread_name_prefix=THREAD_NAME_PREFIX)
    enable_memory_reuse()
    with threadpool_limits(get_cpu_count() // worker_count, "blas"):
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def map_batches[Item, Result](
    job: Callable[[Sequence[Item]], Result],
    items: Sequence[Item],
    description: str,
    scheduler: str | None = None,
    batch_size: int = BATCH_SIZE,
) -> Iterator[Result]:
    """Yield `job` of each batch of `items`, in order. Pending batches are bounded, so memory stays constant."""
    size, worker_count = batch_size, get_cpu_count()
    if batch_size == BATCH_SIZE and scheduler is None:  # A few items are shared evenly, so that no core is idle.
        size = max(1, min(batch_size, math.ceil(len(items) / worker_count)))
    batches = (items[start : start + size] for start in range(0, len(items), size))
    if _is_worker_thread() or (scheduler is None and len(items) <= size):
        yield from map(job, batches)
        return
    with ExitStack() as stack:
        if scheduler is None:
            pool = stack.enter_context(_open_thread_pool(worker_count))
        else:
            pool, worker_count = stack.enter_context(open_cluster_pool(scheduler))
        advance = stack.enter_context(track_progress(description, len(items)))
        for result in pool.map(job, batches, buffersize=2 * worker_count):
            yield result
            advance(size)


def map_tasks[Item, Result](
    job: Callable[[Item], Result], items: Sequence[Item], description: str, maximum: int | None = None
) -> Iterator[Result]:
    """Yield `job` of each item, in order, on up to `maximum` threads. Small eigenproblems need one core each."""
    if _is_worker_thread() or len(items) <= 1:
        yield from map(job, items)
        return
    worker_count = min(get_cpu_count(), len(items), maximum or len(items))
    with _open_thread_pool(worker_count) as pool, track_progress(description, len(items)) as advance:
        for result in pool.map(job, items):
            yield result
            advance(1)


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1
