"""Re-ranking with k-reciprocal encoding (Zhong et al., CVPR 2017), in memory that grows linearly with the set.

The distances are those of `torchreid.utils.re_ranking`. Each image has only a few dozen reciprocal neighbours, so
every matrix over all pairs of images is sparse here.
"""

import numpy as np
import torch
from scipy import sparse

from cmae_reid.arrays import iterate_chunks

# The paper's k1, k2 and lambda, which torchreid's engine does not expose.
NEIGHBOURS, AVERAGED, ORIGINAL_SHARE = 20, 6, 0.3
BLOCK = 1 << 20  # Values in one dense block.
MIN_BLOCK_ROWS = 128  # With fewer rows, the matrix product is limited by memory bandwidth.


def compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (len(first), len(second)) squared Euclidean distances between rows."""
    distances = (-2 * first) @ second.T
    distances += np.vecdot(first, first)[:, None]
    distances += np.vecdot(second, second)
    return distances


def _find_nearest_and_farthest(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's `count` nearest rows, itself first, and its squared distance to the farthest row.

    One pass of products gives both. faiss would need a second search, and crashes beside torch on macOS.
    """
    nearest, farthest = np.empty((len(rows), count), np.int64), np.empty(len(rows), np.float32)
    lengths = np.vecdot(rows, rows)
    for part in iterate_chunks(len(rows), len(rows), max(BLOCK, MIN_BLOCK_ROWS * len(rows))):
        block = (-2 * rows[part]) @ rows.T
        block += lengths
        farthest[part] = block.max(axis=1) + lengths[part]
        np.fill_diagonal(block[:, part], -np.inf)  # Even among many copies of one image.
        nearest[part] = torch.from_numpy(block).topk(count, largest=False).indices.numpy()
    return nearest, np.maximum(farthest, np.finfo(np.float32).tiny)


def _build_neighbour_graph(nearest: np.ndarray) -> sparse.csr_array:
    """Return a (rows, rows) matrix with a 1 from each row to each of its `nearest` neighbours."""
    rows, count = nearest.shape
    starts = np.arange(rows + 1) * count
    return sparse.csr_array((np.ones(nearest.size, np.float32), nearest.flatten(), starts), shape=(rows, rows))


def _build_reciprocal_graph(nearest: np.ndarray) -> sparse.csr_array:
    """Return a matrix with a 1 for each pair of rows that are among each other's `nearest` neighbours."""
    graph = _build_neighbour_graph(nearest)
    return graph.multiply(graph.T).tocsr()


def _expand_neighbours(nearest: np.ndarray) -> sparse.csr_array:
    """Return each row's k-reciprocal set, plus its members' k/2-reciprocal sets that are over 2/3 inside it."""
    wide, close = _build_reciprocal_graph(nearest), _build_reciprocal_graph(nearest[:, : NEIGHBOURS // 2 + 1])
    shared = (wide @ close.T).multiply(wide).tocsr()
    shared.data = (3 * shared.data > 2 * close.sum(axis=1)[shared.indices]).astype(np.float32)
    shared.eliminate_zeros()
    return (wide + shared @ close).tocsr()


class Reranking:
    """The re-ranked distances between queries and a gallery, given as (queries, values) and (gallery, values)."""

    def __init__(self, queries: np.ndarray, gallery: np.ndarray) -> None:
        rows = np.concatenate([queries, gallery], dtype=np.float32)
        rows -= rows.mean(axis=0)  # A large common offset would cause catastrophic cancellation in float32.
        self._queries, self._gallery = rows[: len(queries)], rows[len(queries) :]
        nearest, self._farthest = _find_nearest_and_farthest(rows, min(NEIGHBOURS + 1, len(rows)))
        weights = self._weight_neighbours(_expand_neighbours(nearest), rows)
        averaged = nearest[:, :AVERAGED]
        encoded = (_build_neighbour_graph(averaged) @ weights / averaged.shape[1]).tocsr()
        self._query_weights, self._gallery_weights = encoded[: len(queries)], encoded[len(queries) :].tocsc()

    def _weight_neighbours(self, neighbours: sparse.csr_array, rows: np.ndarray) -> sparse.csr_array:
        """Return the paper's k-reciprocal feature: neighbour weights that decrease with distance and sum to 1."""
        owners = np.repeat(np.arange(len(rows)), np.diff(neighbours.indptr))
        weights = np.empty(len(owners), np.float32)
        for part in iterate_chunks(len(owners), rows.shape[1], BLOCK):
            differences = rows[owners[part]] - rows[neighbours.indices[part]]
            weights[part] = np.exp(-np.square(np.vecdot(differences, differences) / self._farthest[owners[part]]))
        weights /= np.bincount(owners, weights)[owners]
        return sparse.csr_array((weights, neighbours.indices, neighbours.indptr), shape=neighbours.shape)

    def _compute_overlap(self, query: int) -> np.ndarray:
        """Return, for each gallery row, the sum of the element-wise minimum of its weights and those of `query`."""
        own = slice(*self._query_weights.indptr[query : query + 2])
        columns = self._gallery_weights[:, self._query_weights.indices[own]]
        smaller = np.minimum(columns.data, np.repeat(self._query_weights.data[own], np.diff(columns.indptr)))
        return np.bincount(columns.indices, smaller, len(self._gallery))

    def compute_distances(self, queries: np.ndarray) -> np.ndarray:
        """Return the (len(queries), gallery) distances for the query indices `queries`."""
        distances = compute_squared_distances(self._queries[queries], self._gallery)
        for row, query in zip(distances, queries, strict=True):
            overlap = self._compute_overlap(query).astype(np.float32)
            jaccard = 1 - overlap / (2 - overlap)
            row[:] = ORIGINAL_SHARE * np.square(row / self._farthest[query]) + (1 - ORIGINAL_SHARE) * jaccard
        return distances
