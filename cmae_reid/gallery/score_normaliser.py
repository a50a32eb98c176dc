"""Probe-side score normalisation: a similarity is taken relative to those of the people who rank next."""

from collections.abc import Hashable, Sequence

import numpy as np

from cmae_reid import tuning
from cmae_reid.stores.entries import Entry


def identify_entry(entry: Entry) -> Hashable:
    """Return a value that is equal for entries that are known to show one person, by name or else by track."""
    if entry.pid is not None:
        return (entry.pid,)
    return entry.key if entry.track is None else (entry.camid, entry.track)


class ScoreNormaliser:
    """Turns a squared distance d² into the score (offset − d²) / scale, which is comparable between probes.

    The score is the similarity of the probe's direction to the entry, less a part of the probe's hub level: its mean
    similarity to the people who rank just after the nearest. So neither a track's length nor a common look makes a
    match likelier.

    Args:
        entries: A sample of the gallery.
        codes: Their (n, dim) codes.
    """

    def __init__(self, entries: Sequence[Entry], codes: np.ndarray) -> None:
        indices: dict[Hashable, int] = {}
        people = np.array([indices.setdefault(identify_entry(entry), len(indices)) for entry in entries], np.int64)
        self._order = np.argsort(people)
        self._person_starts = np.searchsorted(people[self._order], np.arange(len(indices)))
        self._codes, self._squared_norms = codes, np.vecdot(codes, codes)
        self._weight = tuning.PROBE_HUB_WEIGHT * len(indices) / (len(indices) + tuning.HALF_HUB_WEIGHT_PEOPLE)

        # Without names, one person's other tracks may hold several of the first ranks.
        ranks = np.array(tuning.NAMED_HUB_RANKS)
        if 2 * sum(entry.pid is None for entry in entries) > len(entries):
            ranks = np.maximum(tuning.UNNAMED_HUB_RANKS, np.multiply(tuning.UNNAMED_HUB_SHARES, len(indices)))
        self._ranks = slice(min(int(ranks[0]), len(indices) - 1), int(ranks[1]))

    def compute_affine(self, probes: np.ndarray, is_own: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the offsets and scales of (probes, dim) codes. `is_own` masks (probes, entries) out."""
        lengths, mean_squared_norm = np.linalg.norm(probes, axis=1).clip(1e-12), self._squared_norms.mean()
        similarities = probes @ self._codes.T - (self._squared_norms - mean_squared_norm) / 2
        if is_own is not None:
            similarities[is_own] = similarities.min()
        person_similarities = np.maximum.reduceat(similarities[:, self._order], self._person_starts, axis=1)
        hub_levels = -np.sort(-person_similarities, axis=1)[:, self._ranks].mean(axis=1)
        return lengths**2 + mean_squared_norm - 2 * self._weight * hub_levels, 2 * lengths
