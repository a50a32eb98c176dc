"""The compressed index behind `Gallery(recall=...)`, and its tuning. Its shortlist is rescored exactly."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import faiss
import numpy as np

from cmae_reid.arrays import iterate_chunks
from cmae_reid.stores.quantiser import Quantiser
from cmae_reid.stores.store import SearchParameters
from cmae_reid.stores.table import Table

MAX_STALE = 0.02


@dataclass(frozen=True)
class RowMask:
    """The rows that a search may return, as a flag for each row."""

    mask: np.ndarray

    @cached_property
    def count(self) -> int:
        return int(np.count_nonzero(self.mask))

    @cached_property
    def rows(self) -> np.ndarray:
        return np.flatnonzero(self.mask)

    @cached_property
    def bits(self) -> np.ndarray:
        return np.packbits(self.mask, bitorder="little")


class ApproximateIndex:
    """faiss indexes over a table's compressed rows. They are built in memory, so faiss never parses a file.

    An index is never changed: for this kind, faiss's removal lowers the recall, and its `merge_from` can write out of
    bounds. Rows that hold another entry than when the main index was built get a second, small one, until there are
    enough of them to be worth a rebuild. Their stale codes only waste a candidate each.
    """

    def __init__(self, quantiser: Quantiser, table: Table) -> None:
        self.quantiser, self._table = quantiser, table
        self._indexes: list[faiss.Index] = []
        self._serials = np.empty(0, np.int64)  # The serial of each row when the main index was built.
        self._coverage: tuple[RowMask, np.ndarray] | None = None
        self.is_current = False
        """Clear this cache when the table changes."""

    def refresh_indexes(self) -> None:
        if self.is_current:
            return
        serials, lists, compressed = (self._table[name] for name in ("serials", "lists", "compressed"))
        count, shared = len(serials), min(len(serials), len(self._serials))
        reused = np.flatnonzero(serials.read_range(0, shared) != self._serials[:shared])
        if len(reused) + abs(count - len(self._serials)) > MAX_STALE * count:
            self._indexes, self._serials = [], np.empty(0, np.int64)  # Free the old index before building the new one.
            self._indexes = [self.quantiser.build_index(self._iterate_batches())]
            self._serials = serials.copy_range(0, count)
        else:
            del self._indexes[1:]
            if len(recent := np.append(reused, np.arange(shared, count))):
                self._indexes.append(
                    self.quantiser.build_index([(lists.take_rows(recent), compressed.take_rows(recent), recent)])
                )
        self.is_current = True

    def _iterate_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield all rows as `Quantiser.build_index` takes them, so that they are never all copied at once."""
        lists, compressed = self._table["lists"].read_all_rows(), self._table["compressed"]
        for part in iterate_chunks(len(lists), compressed.shape[0]):
            yield lists[part], compressed.copy_range(part.start, part.stop), np.arange(part.start, part.stop)

    def _compute_list_shares(self, rows: range | np.ndarray) -> np.ndarray:
        """Return the share of these rows in each list, estimated from a sample."""
        sample = np.asarray(rows[:: max(1, len(rows) // 4096)])
        return np.bincount(self._table["lists"].read_all_rows()[sample], minlength=len(self.quantiser.centres)) / len(
            sample
        )

    def _count_lists_to_probe(self, queries: np.ndarray, lists: int, allowed: RowMask) -> int:
        """Return `lists`, or more if the allowed rows are concentrated in other lists, as one camera's may be."""
        if self._coverage is None or self._coverage[0] is not allowed:
            shares = [self._compute_list_shares(rows) for rows in (range(len(allowed.mask)), allowed.rows)]
            self._coverage = allowed, np.array(shares)
        of_all, of_allowed = self._coverage[1][:, self.quantiser.rank_lists(queries)].cumsum(axis=2)
        needed = (of_allowed < 0.6 * of_all[:, [lists - 1]]).sum(axis=1) + 1
        return max(lists, int(needed.max()))

    def find_candidates(
        self, probes: np.ndarray, lists: int, length: int, allowed: RowMask | None = None
    ) -> np.ndarray:
        """Return (probes, length) rows, best first by compressed score. −1 is padding, and a row may be repeated."""
        self.refresh_indexes()
        queries = self.quantiser.transform_probes(probes)
        options = faiss.SearchParametersIVF()
        options.nprobe = lists if allowed is None else self._count_lists_to_probe(queries, lists, allowed)
        if allowed is not None:
            selector = faiss.IDSelectorBitmap(len(allowed.bits), faiss.swig_ptr(allowed.bits))
            options.sel = selector  # faiss takes only its address, so the name must outlive the search.
        found = [index.search(queries, length, params=options) for index in self._indexes]
        rows = found[0][1]
        if len(found) > 1:
            scores, rows = (np.hstack(halves) for halves in zip(*found, strict=True))
            rows = np.take_along_axis(rows, np.argsort(-scores, axis=1, kind="stable")[:, :length], 1)
        rows[rows >= len(self._table["serials"])] = -1
        return rows

    def rank_true_neighbours(self, probes: np.ndarray, truth: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Return, for the (probes, neighbours) true rows, each one's list rank, and its scan rank or else `length`."""
        list_ranks = self.quantiser.rank_lists(self.quantiser.transform_probes(probes)).argsort(axis=1)
        scan_ranks = np.full(truth.shape, length)
        for probe, listed in enumerate(self.find_candidates(probes, len(self.quantiser.centres), length)):
            _, found, ranks = np.intersect1d(truth[probe], listed, return_indices=True)
            scan_ranks[probe, found] = ranks
        return np.take_along_axis(list_ranks, self._table["lists"].take_rows(truth), 1), scan_ranks


MIN_ENTRIES = 20_000  # Below this an exact search takes about a millisecond.
NEIGHBOURS = 10  # Recall is the share of this many true neighbours that are found.
MAX_DEPTH = 640  # The largest neighbour count that search parameters are tuned for.
MAX_SHORTLIST = 8192
RESCORE_COST = 400  # One more entry in the shortlist costs about as much as scanning this many.
STANDARD_ERRORS = 3


def list_depths(entries: int) -> list[int]:
    """Return the neighbour counts 10, 20, 40 and so on, up to where an exact search is faster than a scan."""
    depths = [NEIGHBOURS]
    while 2 * depths[-1] <= min(MAX_DEPTH, entries // 256):
        depths.append(2 * depths[-1])
    return depths


def get_max_shortlist_length(entries: int) -> int:
    return min(MAX_SHORTLIST, entries // 32)


def compute_recall_lower_bound(found: np.ndarray) -> np.ndarray:
    """Return the mean of the per-probe recalls along axis 0, less a margin for the sampling error."""
    return found.mean(axis=0) - (STANDARD_ERRORS * found.std(axis=0) + 0.01) / np.sqrt(len(found))


def _list_geometric_steps(first: float, last: int, count: int) -> np.ndarray:
    return np.unique(np.geomspace(max(first, 1), last, count).round().astype(int))


def _compute_recall_grid(list_steps: np.ndarray, length_steps: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return (probes, *shape) recalls, for each step of the list count and of the shortlist length.

    The arguments are (probes, neighbours): the first step at which each neighbour is reached, or one past the last.
    """
    probes, neighbours = list_steps.shape
    counts = np.zeros((probes, shape[0] + 1, shape[1] + 1), np.float32)
    np.add.at(counts, (np.arange(probes)[:, None], list_steps, length_steps), np.float32(1))
    return counts[:, :-1, :-1].cumsum(axis=1).cumsum(axis=2) / neighbours


def select_search_parameters(
    list_ranks: np.ndarray, scan_ranks: np.ndarray, lists: int, entries: int, recall: float
) -> SearchParameters:
    """Return the cheapest search parameters that reach `recall`.

    Args:
        list_ranks: (probes, neighbours), nearest first: the rank of the neighbour's list among the probe's lists.
        scan_ranks: Its rank in a scan of all of the lists. A scan of fewer can only rank it earlier.
    """
    list_counts, lengths = (
        _list_geometric_steps(lists / 128, lists, 48),
        _list_geometric_steps(NEIGHBOURS, get_max_shortlist_length(entries), 48),
    )
    list_steps = np.searchsorted(list_counts, list_ranks, "right")
    length_steps = np.searchsorted(lengths, scan_ranks, "right")
    costs = entries * list_counts[:, None] / lists + RESCORE_COST * lengths
    chosen, recalls = [], []
    for depth in list_depths(entries):
        found = _compute_recall_grid(list_steps[:, :depth], length_steps[:, :depth], costs.shape)
        is_sufficient = compute_recall_lower_bound(found) >= recall
        if not is_sufficient.any():
            break
        row, column = np.unravel_index(np.where(is_sufficient, costs, np.inf).argmin(), costs.shape)
        chosen.append([int(list_counts[row]), int(lengths[column])])
        recalls.append(float(found[:, row, column].mean()))
    if not chosen:
        return SearchParameters(0, 0, 1.0, entries)
    return SearchParameters(chosen[0][0], chosen[0][1], recalls[0], entries, chosen[1:])


def get_parameters_for_depth(effort: SearchParameters, neighbours: float) -> list[int] | None:
    """Return the list count and shortlist length that reach the recall at this depth, or None if none does."""
    measured = [[effort.lists, effort.shortlist], *effort.deeper] if effort.lists else []
    for doublings, pair in enumerate(measured):
        if neighbours <= NEIGHBOURS << doublings:
            return pair
    return None
