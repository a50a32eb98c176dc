"""Compressing codes to a bit and a half a value, for a scan that ranks them roughly.

The nearest code x to a probe q has the largest q·x − |x|²/2. With that last term as one more value of x, and a 1 in q,
this is an inner product. Each principal axis adds to it in proportion to the spread of both q and x along the axis, so
the axes are weighted by that, and the bits go where the weighted spread is.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import faiss
import numpy as np

from cmae_reid.serialization.schema import QuantiserState

GROUP_WIDTH = 4  # The most axes that share one 4-bit code.
GROUP_BITS = 4
BITS_PER_VALUE = 1.5
MIN_GROUPS = 16
COARSE_AXES = 64  # Lists are assigned on the axes of highest variance. More axes would cost time and gain little.
TRAINING_ROWS_PER_LIST = 100
MAX_LISTS = 4096


def count_lists(entries: int) -> int:
    """Return the number of inverted lists. It is low, because opening a list costs as much as scanning 1,000 codes."""
    return min(round(entries**0.5 / 3), MAX_LISTS)


def count_groups(dim: int) -> int:
    """Return the number of groups. It is even, because two groups share a byte."""
    return max(MIN_GROUPS, 2 * int(np.ceil(dim * BITS_PER_VALUE / 8)))


def _allocate_bits(variances: np.ndarray, bits: int) -> np.ndarray:
    """The bits for each axis that give the least squared error: reverse water-filling."""
    halves = np.log2(variances + 1e-30) / 2
    descending = np.sort(halves)[::-1]
    levels = (np.cumsum(descending) - bits) / np.arange(1, len(halves) + 1)
    return (halves - levels[descending > levels][-1]).clip(0)


def _group_axes(variances: np.ndarray, groups: int) -> np.ndarray:
    """Return each axis's index in (groups × GROUP_WIDTH) slots, such that the groups' bit allocations are balanced."""
    bits = _allocate_bits(variances, groups * GROUP_BITS)
    load, members = np.zeros(groups), np.zeros(groups, int)
    indices = np.empty(len(variances), np.int64)
    for axis in np.argsort(-variances):
        group = np.argmin(np.where(members < GROUP_WIDTH, load, np.inf))
        indices[axis] = group * GROUP_WIDTH + members[group]
        load[group] += bits[axis]
        members[group] += 1
    return indices


def _augment_codes(centred: np.ndarray, axes: np.ndarray, length_weight: float, mean_length: float) -> np.ndarray:
    """Codes on the weighted axes, with the term for their length as the last value."""
    lengths = (mean_length - np.vecdot(centred, centred)) / 2
    return np.column_stack([centred @ axes, length_weight * lengths])


def _assign_centres(lifted: np.ndarray, centres: np.ndarray) -> np.ndarray:
    return faiss.knn(lifted[:, : centres.shape[1]], centres, 1)[1].ravel()


def _scatter_columns(rows: np.ndarray, indices: np.ndarray, groups: int) -> np.ndarray:
    """Return the columns scattered to their slot indices, with zeros in the other slots."""
    sources = np.full(groups * GROUP_WIDTH, len(indices))
    sources[indices] = np.arange(len(indices))
    return np.column_stack([rows, np.zeros(len(rows), np.float32)]).take(sources, axis=1)


@dataclass(frozen=True)
class Quantiser:
    """Encodes a code as the index of its nearest centre, and a product quantisation of the residual.

    Attributes:
        mean: Of the codes, (dim,).
        code_axes, probe_axes: (dim, dim). They weight the axes in opposite ways, so inner products only change scale.
        length_weight, mean_length: Bring the term for a code's length to that scale, and centre it.
        centres: Of the inverted lists, (lists, coarse axes).
        places: The slot index, among the groups, of each of the dim + 1 values.
        codebook: (groups, 16, GROUP_WIDTH).
    """

    mean: np.ndarray
    code_axes: np.ndarray
    probe_axes: np.ndarray
    length_weight: float
    mean_length: float
    centres: np.ndarray
    slots: np.ndarray
    codebook: np.ndarray

    @classmethod
    def train(cls, sample: np.ndarray, lists: int) -> Quantiser:
        """Train on (rows, dim) codes in random order. Probes are assumed to have the same distribution."""
        mean = sample.mean(axis=0)
        centred = sample - mean
        variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(centred.T)))
        top = max(float(variances[-1]), 1e-30)
        weights = np.sqrt((variances[::-1] / top).clip(1e-4))
        code_axes = (axes[:, ::-1] * weights / top**0.5).astype(np.float32)
        probe_axes = (axes[:, ::-1] / weights / top**0.5).astype(np.float32)
        mean_length = float(np.vecdot(centred, centred).mean())
        lifted = _augment_codes(centred, code_axes, 1 / top, mean_length)

        coarse = min(COARSE_AXES, len(mean))
        clustering = faiss.Kmeans(coarse, lists, niter=10, min_points_per_centroid=1)
        clustering.train(lifted[:, :coarse])
        centres = np.asarray(clustering.centroids)
        lifted[:, :coarse] -= centres[_assign_centres(lifted, centres)]

        groups = count_groups(len(mean))
        indices = _group_axes(lifted.var(axis=0), groups)
        product = faiss.ProductQuantizer(groups * GROUP_WIDTH, groups, GROUP_BITS)
        product.cp.min_points_per_centroid = 1
        product.train(_scatter_columns(lifted[:4096], indices, groups))
        codebook = faiss.vector_to_array(product.centroids).reshape(groups, -1, GROUP_WIDTH)
        return cls(mean, code_axes, probe_axes, 1 / top, mean_length, centres, indices, codebook)

    def to_state(self) -> QuantiserState:
        return {
            "mean": self.mean,
            "code_axes": self.code_axes,
            "probe_axes": self.probe_axes,
            "length_weight": self.length_weight,
            "mean_length": self.mean_length,
            "centres": self.centres,
            "places": self.slots,
            "codebook": self.codebook,
        }

    @classmethod
    def from_state(cls, state: QuantiserState) -> Quantiser:
        projection = (
            state["mean"],
            state["code_axes"],
            state["probe_axes"],
            state["length_weight"],
            state["mean_length"],
        )
        return cls(*projection, state["centres"], state["places"], state["codebook"])

    @property
    def group_count(self) -> int:
        return len(self.codebook)

    def encode_codes(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each code's list, of shape (codes,), and its bytes, of shape (codes, groups / 2)."""
        lifted = _augment_codes(codes - self.mean, self.code_axes, self.length_weight, self.mean_length)
        lists = _assign_centres(lifted, self.centres)
        lifted[:, : self.centres.shape[1]] -= self.centres[lists]
        product = faiss.ProductQuantizer(self.group_count * GROUP_WIDTH, self.group_count, GROUP_BITS)
        faiss.copy_array_to_vector(self.codebook.ravel(), product.centroids)
        return lists, product.compute_codes(_scatter_columns(lifted, self.slots, self.group_count))

    def transform_probes(self, probes: np.ndarray) -> np.ndarray:
        """Return the probes as queries for the index from `build_index`."""
        turned = (probes - self.mean) @ self.probe_axes
        return _scatter_columns(
            np.column_stack([turned, np.ones(len(probes), np.float32)]), self.slots, self.group_count
        )

    def rank_lists(self, queries: np.ndarray) -> np.ndarray:
        """(queries, lists): the order in which a scan takes the lists."""
        return np.argsort(-queries[:, self.slots[: self.centres.shape[1]]] @ self.centres.T, axis=1)

    @cached_property
    def coarse_index(self) -> faiss.Index:
        """The centres, to be ranked by their inner product with a query."""
        index = faiss.IndexFlatIP(self.group_count * GROUP_WIDTH)
        index.add(_scatter_columns(self.centres, self.slots[: self.centres.shape[1]], self.group_count))
        return index

    def build_index(self, batches: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> faiss.Index:
        """Return a faiss fast-scan index. Each batch has the two outputs of `encode_codes`, and their rows as ids."""
        width, count = self.group_count * GROUP_WIDTH, len(self.centres)
        plain: Any = faiss.IndexIVFPQ(
            self.coarse_index, width, count, self.group_count, GROUP_BITS, faiss.METRIC_INNER_PRODUCT
        )
        faiss.copy_array_to_vector(self.codebook.ravel(), plain.pq.centroids)
        plain.is_trained = True
        for lists, compressed, rows in batches:
            list_bytes = lists.astype("<u2").view(np.uint8).reshape(-1, 2)[:, : plain.coarse_code_size()]
            plain.add_sa_codes(np.column_stack([list_bytes, compressed]), rows)
        index: Any = faiss.IndexIVFPQFastScan(plain)
        # Only faiss's reference implementation reads the plain index, which would double the memory.
        index.orig_invlists, index.referenced_objects = None, [self.coarse_index]
        return index
