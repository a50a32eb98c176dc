"""Scores of a linking against true people."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching


@dataclass(frozen=True)
class LinkScores:
    """Shares from 0 to 1, or None where there is no pair to score.

    Attributes:
        precision: Of the pairs of tracks that were linked, those that show one person.
        recall: Of the pairs that show one person, those that were linked.
        f1: Their harmonic mean.
        idf1: The share of the tracks that the best one-to-one matching of found and true people gets right.
        count_error: `person_count` over `true_person_count`, less 1.
    """

    track_count: int
    person_count: int
    true_person_count: int
    precision: float | None
    recall: float | None
    f1: float | None
    idf1: float
    count_error: float


def _count_tracks(people: np.ndarray, true_people: np.ndarray) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """Return the (found, true) table of numbers of tracks, and each track's row and column in it."""
    rows, columns = (np.unique(values, return_inverse=True)[1] for values in (people, true_people))
    return sparse.csr_array((np.ones(len(rows), np.int64), (rows, columns))), rows, columns


def _count_pairs(sizes: np.ndarray) -> int:
    return int((sizes * (sizes - 1) // 2).sum())


def score_links(people: np.ndarray, true_people: np.ndarray) -> LinkScores:
    """Compare the (tracks,) found and true people."""
    table = _count_tracks(people, true_people)[0]
    right_count, linked_count, true_count = map(_count_pairs, (table.data, table.sum(axis=1), table.sum(axis=0)))
    return LinkScores(
        track_count=len(people),
        person_count=table.shape[0],
        true_person_count=table.shape[1],
        precision=right_count / linked_count if linked_count else None,
        recall=right_count / true_count if true_count else None,
        f1=2 * right_count / (linked_count + true_count) if linked_count + true_count else None,
        idf1=compute_matched_total(table) / len(people),
        count_error=table.shape[0] / table.shape[1] - 1,
    )


def compute_matched_total(overlaps: sparse.csr_array) -> float:
    """Return the greatest sum of integer `overlaps` with at most one in each row and each column: IDF1's IDTP."""
    # The solver matches every row, so each gets a column of its own. Adding 1 keeps those entries from being zeros.
    shifted = sparse.csr_array((overlaps.data + 1.0, overlaps.indices, overlaps.indptr), overlaps.shape)
    padded = sparse.hstack([shifted, sparse.eye_array(overlaps.shape[0])], format="csr")
    return float((padded[min_weight_full_bipartite_matching(padded, maximize=True)] - 1).sum())


def find_right_assignments(people: np.ndarray, true_people: np.ndarray) -> np.ndarray:
    """Return (tracks,) the event whose probability is a track's score.

    A linked track is right if no true person has more of its person's other tracks than its own does. A track that is
    alone is right if its true person has no other track.
    """
    table, rows, columns = _count_tracks(people, true_people)
    own_counts, maxima = table[rows, columns], table.max(axis=1).toarray()[rows]
    maximum_counts = np.bincount(rows, own_counts == maxima)[rows] / maxima
    is_sole_majority = (own_counts == maxima) & (maximum_counts == 1)
    return np.where(np.bincount(rows)[rows] == 1, np.bincount(columns)[columns] == 1, is_sole_majority)
