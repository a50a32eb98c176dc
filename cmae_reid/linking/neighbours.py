"""Each track's nearest tracks, in time that is about linear in their number."""

import numpy as np

from cmae_reid.arrays import iterate_chunks
from cmae_reid.progress import track_progress

LIST_SIZE, SCANNED_LIST_COUNT = 512, 16  # An approximate search scans this many inverted lists of about this size.


def _partition_rows(codes: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each inverted list's rows, and the rows that scan it. faiss's own scan does not use matrix products."""
    rows, list_count = np.arange(len(codes)), len(codes) // LIST_SIZE
    if list_count <= SCANNED_LIST_COUNT:
        return [(members, rows) for members in np.array_split(rows, list_count + 1)]
    import faiss

    kmeans = faiss.Kmeans(codes.shape[1], list_count, niter=10, spherical=True, max_points_per_centroid=64)
    kmeans.train(codes)
    scanned = kmeans.index.search(codes, SCANNED_LIST_COUNT)[1]
    lists = [(rows[scanned[:, 0] == index], rows[(scanned == index).any(axis=1)]) for index in range(list_count)]
    return [(members, queries) for members, queries in lists if len(members)]


def find_neighbour_pairs(codes: np.ndarray, neighbour_count: int) -> np.ndarray:
    """Return (pairs, 2) rows of which the second is among the `neighbour_count` nearest to the first."""
    import faiss  # Only linking needs it, and its own BLAS competes with torch for the cores.

    nearest = faiss.ResultHeap(len(codes), min(neighbour_count + 1, len(codes)), keep_max=True)
    lists = _partition_rows(codes)
    with track_progress("Finding similar tracks", len(lists)) as advance:
        for members, queries in lists:
            for part in iterate_chunks(len(queries), len(members), 1 << 21):
                nearest.add_result_subset(queries[part], codes[queries[part]] @ codes[members].T, members)
            advance(1)
    nearest.finalize()
    rows, ranks = np.nonzero(nearest.I >= 0)
    return np.column_stack([rows, nearest.I[rows, ranks]])
