"""Running one job over many batches, on local cores or on a Dask cluster."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

from threadpoolctl import threadpool_limits

from cmae_reid.arrays import enable_memory_reuse
from cmae_reid.dask_cluster import Pool, open_cluster_pool
from cmae_reid.progress import track_progress

BATCH_SIZE, GPU_BATCH_SIZE = 24, 256
THREAD_NAME_PREFIX = "cmae_reid worker"


def _is_worker_thread() -> bool:
    """Return whether this thread belongs to a pool. Nested jobs run serially, because the other cores are busy."""
    return threading.current_thread().name.startswith(THREAD_NAME_PREFIX)


@contextmanager
def _open_thread_pool(job: Callable[..., Any], maximum: int | None = None) -> Iterator[Pool]:
    """Yield a pool of at most `maximum` threads. The jobs release the GIL, so threads scale and share one model."""
    cores = get_cpu_count()
    workers = max(1, min(cores, maximum or cores))
    pool = ThreadPoolExecutor(workers, thread_name_prefix=THREAD_NAME_PREFIX)
    enable_memory_reuse()
    with threadpool_limits(cores // workers, "blas"):
        try:
            yield partial(pool.submit, job), workers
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
    size = batch_size
    if batch_size == BATCH_SIZE and scheduler is None:  # A few items are shared evenly, so that no core is idle.
        size = max(1, min(batch_size, math.ceil(len(items) / get_cpu_count())))
    if _is_worker_thread() or (scheduler is None and len(items) <= size):
        yield from (job(items[start : start + size]) for start in range(0, len(items), size))
        return
    pool = _open_thread_pool(job) if scheduler is None else open_cluster_pool(job, scheduler)
    with pool as (submit, workers), track_progress(description, len(items)) as advance:
        pending: deque[Any] = deque()
        for start in range(0, len(items), size):
            pending.append(submit(items[start : start + size]))
            while pending and (len(pending) > 2 * workers or start + size >= len(items)):
                yield pending.popleft().result()
                advance(size)


def map_tasks[Item, Result](
    job: Callable[[Item], Result], items: Sequence[Item], description: str, maximum: int | None = None
) -> Iterator[Result]:
    """Yield `job` of each item, in order, on up to `maximum` threads. Small eigenproblems need one core each."""
    if _is_worker_thread() or len(items) == 1:
        yield from map(job, items)
        return
    with (
        _open_thread_pool(job, min(maximum or len(items), len(items))) as (submit, _),
        track_progress(description, len(items)) as advance,
    ):
        for task in [submit(item) for item in items]:
            yield task.result()
            advance(1)


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1
