"""Exact ranking and verification scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cmae_reid.arrays import UNLABELLED, Labels, encode_labels, iterate_chunks, require_both, validate_matrix
from cmae_reid.errors import InputError
from cmae_reid.jit import compile_function

RANKS = (1, 5, 10, 20)
METRIC_TITLES = {f"rank{r}": f"Rank-{r}" for r in RANKS} | {
    "map": "mAP",
    "auc": "AUC",
    "auc_all_pairs": "AUC, all pairs",
}
OPEN_SET_TITLES = {
    "false_match_rate": "Impostors accepted",
    "true_match_rate": "Enrolled found",
    "expected_true_match_rate": "Expected to be found",
    "best_true_match_rate": "Found at the best threshold",
}
# Distances this close, relative to their terms, differ only by single-precision rounding and count as tied.
_ROUNDING = 2.0**-22


@dataclass(frozen=True)
class Scores:
    """Fractions over the probes that have a match in the gallery. `skipped` counts the others."""

    cmc: np.ndarray
    """`cmc[r - 1]` is the fraction of probes with a match in the top r."""
    mean_ap: float
    skipped: int
    ranks: np.ndarray
    """The rank of each probe's first match, from 1. It is 0 for a skipped probe."""

    def rank(self, r: int) -> float:
        """Return the CMC at rank r, which may exceed the gallery's size."""
        return float(self.cmc[min(r, len(self.cmc)) - 1])

    def to_percentages(self) -> dict[str, float]:
        """Return the ranking metrics of results.json."""
        return {f"rank{r}": 100 * self.rank(r) for r in RANKS} | {"map": 100 * self.mean_ap}


def summarise_metrics(trials: Sequence[dict[str, float]]) -> dict[str, dict[str, Any]]:
    """Return each metric's mean, standard deviation and value in every trial."""
    columns = {metric: [trial[metric] for trial in trials] for metric in trials[0]}
    return {name: {"mean": np.mean(row), "std": np.std(row), "trials": row} for name, row in columns.items()}


def evaluate(
    probes: Any,
    gallery: Any,
    probe_ids: Labels,
    gallery_ids: Labels,
    probe_cams: Labels | None = None,
    gallery_cams: Labels | None = None,
) -> Scores:
    """Return CMC and mAP by Euclidean distance, computed for one block of probes at a time.

    With cameras, gallery rows of the probe's own person and camera are excluded, as in torchreid. A non-match that
    ties with a match ranks ahead of it. A row whose id is None matches nothing.
    """
    gallery = validate_matrix(gallery, "gallery")
    probes = validate_matrix(probes, "probes", gallery.shape[1])
    shape = len(probes), len(gallery)
    return _score_blocks(
        _iterate_product_blocks(probes, gallery), shape, probe_ids, gallery_ids, probe_cams, gallery_cams
    )


def evaluate_distances(
    distances: Any,
    probe_ids: Labels,
    gallery_ids: Labels,
    probe_cams: Labels | None = None,
    gallery_cams: Labels | None = None,
) -> Scores:
    """Return the scores of `evaluate` for a precomputed (probes, gallery) matrix of `distances`."""
    distances = validate_matrix(distances, "distances")
    return evaluate_distance_blocks(
        distances.__getitem__, distances.shape, probe_ids, gallery_ids, probe_cams, gallery_cams
    )


def evaluate_distance_blocks(
    compute_distances: Callable[[slice], np.ndarray],
    shape: tuple[int, ...],
    probe_ids: Labels,
    gallery_ids: Labels,
    probe_cams: Labels | None = None,
    gallery_cams: Labels | None = None,
) -> Scores:
    """Return the scores of `evaluate` for a (probes, gallery) `shape`, calling `compute_distances` on row slices."""
    offsets = np.zeros(shape[1])
    blocks = ((part, compute_distances(part).astype(float), offsets, None) for part in iterate_chunks(*shape))
    return _score_blocks(blocks, shape, probe_ids, gallery_ids, probe_cams, gallery_cams)


_Block = tuple[slice, np.ndarray, np.ndarray, np.ndarray | None]


def _iterate_product_blocks(probes: np.ndarray, gallery: np.ndarray) -> Iterator[_Block]:
    """Yield (probe slice, −2 q·g, |g|², |q|²) for blocks of centred probes q and the centred gallery g."""
    gallery = np.ascontiguousarray(gallery, np.float32)
    # Centring on the median avoids catastrophic cancellation when the rows have a large common offset.
    sample = np.sort(gallery[:: len(gallery) // 64 + 1], axis=0)
    centre = sample[len(sample) // 2]
    offsets = _compute_squared_norms(gallery, centre)
    block = np.empty((min(len(probes), max(128, (1 << 23) // len(gallery))), len(gallery)), np.float32)
    for part in iterate_chunks(len(probes), 1, len(block)):
        centred = probes[part].astype(np.float32) - centre
        products = np.matmul(-2 * centred, gallery.T, out=block[: len(centred)])
        yield part, products, offsets, np.einsum("ij,ij->i", centred, centred)


@compile_function(fastmath=True)
def _compute_squared_norms(rows: np.ndarray, centre: np.ndarray) -> np.ndarray:
    lengths = np.empty(len(rows), np.float32)
    for row in range(len(rows)):
        total = 0.0
        for column in range(len(centre)):
            total += (rows[row, column] - centre[column]) ** 2
        lengths[row] = total
    return lengths


@compile_function()
def _rank_probe(
    row: np.ndarray, offsets: np.ndarray, length: float | None, own: np.ndarray, matches: np.ndarray
) -> tuple[int, float]:
    """Return the first match's rank and the average precision, by counting the non-matches ahead of each match."""
    for column in range(len(row)):
        row[column] += offsets[column]
    limits = row[matches]
    if length is not None:
        limits += _ROUNDING * (np.abs(limits) + offsets[matches] + length)
    limits.sort()
    row[own] = np.inf
    if len(limits) > 1000:  # Past this, one sort costs less than a SIMD pass for each match.
        wrong_counts = np.searchsorted(np.sort(row), limits, side="right")
    else:
        wrong_counts = np.empty(len(limits), np.int64)
        for match, limit in enumerate(limits):
            count = np.int32(0)
            for column in range(len(row)):
                count = np.int32(count + (row[column] <= limit))
            wrong_counts[match] = count
    found = np.arange(1, len(limits) + 1)
    return wrong_counts[0] + 1, (found / (found + wrong_counts)).mean()


@compile_function()
def _rank_block(
    block: np.ndarray,
    offsets: np.ndarray,
    lengths: np.ndarray | None,
    by_person: np.ndarray,
    spans: np.ndarray,
    probe_cams: np.ndarray,
    gallery_cams: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    ranks, precisions = np.zeros(len(block), np.int64), np.zeros(len(block))
    for probe, camera in enumerate(probe_cams):
        own = by_person[spans[probe, 0] : spans[probe, 1]]
        matches = own if camera == UNLABELLED else own[gallery_cams[own] != camera]
        if len(matches):
            length = None if lengths is None else lengths[probe]
            ranks[probe], precisions[probe] = _rank_probe(block[probe], offsets, length, own, matches)
    return ranks, precisions


def _score_blocks(
    blocks: Iterable[_Block],
    shape: tuple[int, ...],
    probe_ids: Labels,
    gallery_ids: Labels,
    probe_cams: Labels | None,
    gallery_cams: Labels | None,
) -> Scores:
    probes, gallery = shape
    if not probes or not gallery:
        raise InputError(f"There are {probes} probes and {gallery} gallery rows. Give at least one of each.")
    require_both(probe_cams=probe_cams, gallery_cams=gallery_cams)
    queries, people = encode_labels(probe_ids=(probe_ids, probes), gallery_ids=(gallery_ids, gallery))
    seen_by, cameras = encode_labels(probe_cams=(probe_cams, probes), gallery_cams=(gallery_cams, gallery))
    by_person = np.argsort(people)
    spans = np.searchsorted(people[by_person], queries[:, None] + [0, 1]) * (queries != UNLABELLED)[:, None]
    ranks, precisions = np.zeros(probes, np.int64), np.zeros(probes)
    for part, block, offsets, lengths in blocks:
        ranks[part], precisions[part] = _rank_block(
            block, offsets, lengths, by_person, spans[part], seen_by[part], cameras
        )
    scored = ranks > 0
    if not scored.any() and np.any(spans[:, 1] > spans[:, 0]):
        raise InputError("Every match comes from its probe's own camera, and those do not count. Use two cameras.")
    if not scored.any():
        raise InputError("No probe's person is in the gallery. Check that both domains use the same ids.")
    cmc = np.cumsum(np.bincount(ranks[scored] - 1, minlength=gallery)) / scored.sum()
    return Scores(cmc, float(precisions[scored].mean()), int((~scored).sum()), ranks)


def score_verification(true: np.ndarray, false: np.ndarray, rates: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the AUC for the distances of `true` and `false` pairs, and the ROC at the false accept `rates`."""
    from sklearn.metrics import auc, roc_curve

    is_true = np.arange(len(true) + len(false)) < len(true)
    false_accepts, true_accepts, _ = roc_curve(is_true, -np.concatenate([true, false]))
    return float(auc(false_accepts, true_accepts)), np.interp(rates, false_accepts, true_accepts)
