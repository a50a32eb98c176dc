"""Numbered codes and their nearest neighbours, exact or at a measured recall."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

import faiss
import numpy as np

from cmae_reid.arrays import iterate_chunks
from cmae_reid.serialization.container import pack_container, unpack_container
from cmae_reid.stores.approximate_index import (
    MIN_ENTRIES,
    NEIGHBOURS,
    ApproximateIndex,
    RowMask,
    get_max_shortlist_length,
    get_parameters_for_depth,
    list_depths,
    select_search_parameters,
)
from cmae_reid.stores.quantiser import TRAINING_ROWS_PER_LIST, Quantiser, count_groups, count_lists
from cmae_reid.stores.store import SearchParameters
from cmae_reid.stores.table import Column, Table

CALIBRATION_PROBES = 500
MIN_PROBES = 200  # Without a calibration sample, search is exact until this many distinct probes have been searched.
RETRAIN_FACTOR = 4  # The factor of growth after which the quantiser is retrained.


class VectorIndex:
    """Rows 0 to n − 1 of a table, with no gaps. Not safe between threads: the store holds the lock.

    Writers keep the compressed rows up to date, so no search has to wait for training.
    """

    def __init__(self, table: Table) -> None:
        self._table, self._dim = table, table.settings["dim"]
        table.declare_column("codes", "<f4", self._dim)
        table.declare_column("serials", "<i8")
        table.declare_column("lists", "<i2")
        table.declare_column("compressed", "|u1", count_groups(self._dim) // 2)
        table.declare_column("quantiser", "|u1")
        self._loaded: tuple[str, ApproximateIndex] | None = None
        self._recorded_ranks: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # Keyed by the probe's hash.
        self._recorded_size = 0
        self._fitted_parameters: dict[float, SearchParameters] = {}  # Keyed by the recall that it was selected for.

    def __len__(self) -> int:
        return len(self._table["codes"])

    @property
    def _approximate_index(self) -> ApproximateIndex | None:
        trained = self._table.settings.get("quantiser")
        if not trained:
            return None
        if self._loaded is None or self._loaded[0] != trained["name"]:
            packed = self._table["quantiser"]
            quantiser = Quantiser.from_state(
                unpack_container(packed.copy_range(0, len(packed)), "The index").parts["quantiser"]
            )
            self._loaded = trained["name"], ApproximateIndex(quantiser, self._table)
            self._recorded_ranks, self._fitted_parameters = {}, {}
        return self._loaded[1]

    def _store_quantiser(self, quantiser: Quantiser, trained_on: int) -> None:
        packed = b"".join(pack_container({"quantiser": quantiser.to_state()}))
        self._table["quantiser"].replace_rows(np.frombuffer(packed, np.uint8))
        self._table.settings["quantiser"] = {"name": secrets.token_hex(8), "entries": trained_on}

    def invalidate_index(self) -> None:
        """Call this after the table has changed."""
        if self._loaded:
            self._loaded[1].is_current = False

    def build_index(self) -> None:
        """Build the index now, so that the first approximate search does not have to."""
        if self._approximate_index:
            self._approximate_index.refresh_indexes()

    def append_codes(self, codes: np.ndarray) -> None:
        """Append the codes. Each row gets a random serial, by which the index detects that a row has been reused."""
        self._table["codes"].append_rows(codes)
        self._table["serials"].append_rows(np.frombuffer(secrets.token_bytes(8 * len(codes)), np.int64))

    def delete_rows(self, rows: np.ndarray) -> None:
        """The last rows fill the gaps."""
        self._table["codes"].delete_rows(rows)
        self._table["serials"].delete_rows(rows)
        if len(lists := self._table["lists"]):
            modified = np.unique(lists.take_rows(rows))
            lists.delete_rows(rows)
            self._table["compressed"].delete_rows(rows)
            self._clear_centres(modified[~np.isin(modified, lists.read_all_rows(), kind="table")])

    def _clear_centres(self, emptied: np.ndarray) -> None:
        """Clear the centres of empty lists, since one may be the mean of an erased person's codes."""
        if len(emptied) and self._approximate_index:
            centres = self._approximate_index.quantiser.centres.copy()
            centres[emptied] = 0
            self._store_quantiser(
                replace(self._approximate_index.quantiser, centres=centres),
                self._table.settings["quantiser"]["entries"],
            )

    def update_compressed_codes(self) -> None:
        """Bring the compressed rows up to date, after a change of the codes or of the recall."""
        settings, codes = self._table.settings, self._table["codes"]
        needs_index = settings["recall"] is not None and len(self) >= MIN_ENTRIES
        trained = settings.get("quantiser")
        if trained and not (needs_index and len(self) <= RETRAIN_FACTOR * trained["entries"]):
            for name in ("lists", "compressed", "quantiser"):
                self._table[name].truncate_rows(0)
            settings["quantiser"] = None
            self.reset_calibration()
        if needs_index and not settings.get("quantiser"):
            lists = count_lists(len(self))
            sample = np.random.default_rng(0).choice(len(self), lists * TRAINING_ROWS_PER_LIST, replace=False)
            self._store_quantiser(Quantiser.train(codes.take_rows(sample), lists), len(self))
        done = len(self._table["lists"])
        if needs_index and done < len(self) and self._approximate_index:
            for part in iterate_chunks(len(self) - done, self._dim, values=1 << 20):
                lists_of, compressed = self._approximate_index.quantiser.encode_codes(
                    codes.copy_range(done + part.start, done + part.stop)
                )
                self._table["lists"].append_rows(lists_of)
                self._table["compressed"].append_rows(compressed)
        self.invalidate_index()

    def reset_calibration(self) -> None:
        self._table.settings["effort"], self._fitted_parameters, self._recorded_ranks = None, {}, {}

    @property
    def effort(self) -> SearchParameters | None:
        """The search parameters in the file, or else those tuned on the searches so far. None if they are stale."""
        settings = self._table.settings
        known = [
            settings["effort"] and SearchParameters.from_state(settings["effort"]),
            self._fitted_parameters.get(settings["recall"]),
        ]
        valid_parameters = [effort for effort in known if effort and effort.is_valid_for(len(self))]
        return valid_parameters[0] if valid_parameters and settings.get("quantiser") else None

    def calibrate_recall(self, probes: np.ndarray) -> None:
        """Tune the search parameters on (n, dim) probe codes."""
        if self._approximate_index:
            self.reset_calibration()
            sample = np.random.default_rng(0).permutation(len(probes))[:CALIBRATION_PROBES]
            self._record_ranks(probes[sample], NEIGHBOURS)
            self._table.settings["effort"] = self._fit_parameters().to_state()

    def _record_ranks(self, probes: np.ndarray, k: int) -> np.ndarray:
        """Return each probe's exact k nearest rows, and record their ranks in the scan. The probes are not stored."""
        assert self._approximate_index
        if list_depths(len(self)) != list_depths(self._recorded_size) or abs(self._recorded_size / len(self) - 1) > 0.1:
            self._recorded_ranks, self._recorded_size = {}, len(self)
        deepest = list_depths(len(self))[-1]
        truth = find_nearest_rows(self._table["codes"], probes, max(k, deepest))
        ranks = self._approximate_index.rank_true_neighbours(
            probes, truth[:, :deepest], get_max_shortlist_length(len(self))
        )
        for probe, list_ranks, scan_ranks in zip(probes, *ranks, strict=True):
            self._recorded_ranks[hash(probe.tobytes())] = list_ranks, scan_ranks
        return truth[:, :k]

    def _fit_parameters(self) -> SearchParameters:
        assert self._approximate_index
        list_ranks, scan_ranks = (np.array(ranks) for ranks in zip(*self._recorded_ranks.values(), strict=True))
        lists, recall = len(self._approximate_index.quantiser.centres), self._table.settings["recall"]
        self._fitted_parameters[recall] = select_search_parameters(
            list_ranks, scan_ranks, lists, self._recorded_size, recall
        )
        self._recorded_ranks = {}
        return self._fitted_parameters[recall]

    def find_nearest(
        self, probes: np.ndarray, k: int, allowed: RowMask | None = None, surplus: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each probe's nearest rows and their distances. k is at most the number of allowed rows.

        There are k columns, and up to `surplus` more from the same scan, in which −1 is padding.
        """
        if self._approximate_index and len(self._recorded_ranks) >= MIN_PROBES:
            self._fit_parameters()
        if self.effort or allowed is not None or not self._approximate_index:
            return self._search_approximately(probes, k, allowed, surplus)
        sample, rest = np.split(probes, [MIN_PROBES])
        wide = min(k + surplus, len(self))
        first = rescore_candidates(self._table["codes"], sample, self._record_ranks(sample, wide), wide)
        # Tuning would double a single probe's latency, so it is deferred to the next search.
        if len(self._recorded_ranks) >= MIN_PROBES and len(probes) > 1:
            self._fit_parameters()
        if not len(rest):
            return first
        rows, distances = self._search_approximately(rest, k, None, surplus)
        return np.concatenate([first[0], rows]), np.concatenate([first[1], distances])

    def _search_approximately(
        self, probes: np.ndarray, k: int, allowed: RowMask | None, surplus: int
    ) -> tuple[np.ndarray, np.ndarray]:
        available = len(self) if allowed is None else allowed.count
        wide, effort = min(k + surplus, available), self.effort
        # The k nearest of a tenth of the rows are about as distant as the 10 k nearest of all rows.
        measured = effort and get_parameters_for_depth(effort, max(k, NEIGHBOURS) * len(self) / available)
        if not (effort and measured and self._approximate_index):
            return self._search_exactly(probes, wide, allowed)
        length = max(wide, (get_parameters_for_depth(effort, k) or measured)[1])
        rows, distances = np.empty((len(probes), wide), np.int64), np.empty((len(probes), wide), np.float32)
        for part in iterate_chunks(len(probes), length, values=1 << 20):
            listed = self._approximate_index.find_candidates(probes[part], measured[0], length, allowed)
            rows[part], distances[part] = rescore_candidates(self._table["codes"], probes[part], listed, wide)
        if (short := rows[:, k - 1] < 0).any():  # The scanned lists had too few allowed rows.
            rows[short], distances[short] = self._search_exactly(probes[short], wide, allowed)
        return rows, distances

    def _search_exactly(self, probes: np.ndarray, k: int, allowed: RowMask | None) -> tuple[np.ndarray, np.ndarray]:
        listed = find_nearest_rows(self._table["codes"], probes, k, None if allowed is None else allowed.rows)
        return rescore_candidates(self._table["codes"], probes, listed, k)


FEW_PROBES = 6  # Up to this many probes, a search is memory-bound.
PROBE_BATCH_SIZE = 1024
RUN_VALUES, RESCORE_VALUES = 1 << 21, 1 << 17  # Sizes that stay in the processor's caches.
UNCACHED_RESCORE_VALUES = 1 << 23  # Each batch of candidates may read every block of the codes from the file.


def _iterate_ranges(codes: Column, rows: np.ndarray | None, width: int) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each range of codes with any of the ascending `rows`: its first row, its codes and those rows' indices."""
    for part in iterate_chunks(len(codes), width, RUN_VALUES):
        if rows is None:
            indices = np.arange(part.stop - part.start)
        else:
            indices = rows[slice(*np.searchsorted(rows, [part.start, part.stop]))] - part.start
        if len(indices):
            yield part.start, codes.read_range(part.start, part.stop), indices


def _compute_direct_distances(probes: np.ndarray, run: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return (probes, indices) squared distances, without copying the codes."""
    squares, dim = np.empty((len(probes), len(indices)), np.float32), probes.shape[1]
    for row, probe in zip(squares, probes, strict=True):
        if len(indices) == len(run):
            faiss.fvec_L2sqr_ny(*map(faiss.swig_ptr, (row, probe, run)), dim, len(run))  # type: ignore[attr-defined]
        else:
            pointers = map(faiss.swig_ptr, (row, probe, run, indices))
            faiss.fvec_L2sqr_by_idx(*pointers, dim, 1, len(indices))  # type: ignore[attr-defined]
    return squares


def _compute_product_distances(probes: np.ndarray, run: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return (probes, indices) squared distances less each probe's squared length, which changes no ranking."""
    chosen = run if len(indices) == len(run) else run[indices]
    squares = (-2 * probes) @ chosen.T
    squares += np.vecdot(chosen, chosen)
    return squares


def find_nearest_rows(codes: Column, probes: np.ndarray, k: int, rows: np.ndarray | None = None) -> np.ndarray:
    """(probes, k) rows, nearest first, from among the ascending `rows` or all. There must be k.

    faiss.knn takes one pass over the codes for each probe until there are several hundred, which is far slower.
    """
    found = []
    for part in iterate_chunks(len(probes), 1, PROBE_BATCH_SIZE):
        batch = probes[part]
        squares_of = _compute_direct_distances if len(batch) <= FEW_PROBES else _compute_product_distances
        best = faiss.ResultHeap(len(batch), k)
        for first, run, indices in _iterate_ranges(codes, rows, max(batch.shape)):
            best.add_result_subset(np.arange(len(batch)), squares_of(batch, run, indices), first + indices)
        best.finalize()
        found.append(best.I)
    return np.concatenate(found)


def rescore_candidates(codes: Column, probes: np.ndarray, listed: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest k of each probe's candidate rows, and their distances. Rows may repeat, and −1 is padding.

    Distances are computed from differences, because the expansion into products loses precision near 0.
    """
    rows = np.sort(listed, axis=1)
    rows[:, 1:][rows[:, 1:] == rows[:, :-1]] = -1
    squares = np.empty(rows.shape, np.float32)
    batch_values = RESCORE_VALUES if codes.is_cacheable else UNCACHED_RESCORE_VALUES
    for part in iterate_chunks(len(rows), rows.shape[1] * probes.shape[1], batch_values):
        differences = codes.take_rows(np.maximum(rows[part], 0))
        differences -= probes[part, None]
        squares[part] = np.vecdot(differences, differences)
    squares[rows < 0] = np.inf
    best = np.arange(len(rows))[:, None], squares.argsort(axis=1, kind="stable")[:, :k]
    return rows[best], np.sqrt(squares[best])
