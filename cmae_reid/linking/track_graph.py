"""The appearance score of two tracks, and a sparse graph of the pairs that may be one person.

With d as one less the cosine, two tracks score 1 − d / √(l₁ l₂). A track's level l is its mean d to its nearest
impostors, so that a common appearance scores less than a distinctive one. It is measured on references: a few tracks of
each presumed person, so that a person with many tracks does not set their own level. The score is bilinear, so its mean
between two clusters follows from the sums of their vectors.
"""

from dataclasses import dataclass

import numpy as np

from cmae_reid.arrays import compute_group_sums, iterate_chunks, l2_normalise, sample_indices
from cmae_reid.jit import compile_function
from cmae_reid.linking.neighbours import find_neighbour_pairs

MAX_REFERENCES = 3000  # Keeps time linear in the tracks.
NEIGHBOUR_COUNT, REFERENCE_NEIGHBOUR_COUNT = 24, 12  # The edges of each track, and the further ones of a reference.
MAX_GROUP_REFERENCES = 8
LEVEL_RANKS = 4, 14  # The slice of a track's nearest references that sets its level.
PRIOR_REFERENCES = 3  # A level and the scores' spread are shrunk towards their defaults by so many references.
DEFAULT_SPREAD = 0.15
CAMERA_MEAN_REFERENCES = 20  # A camera's mean over so many references is subtracted by half.


@compile_function(fastmath=True)
def compute_pair_products(vectors: np.ndarray, signs: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return (pairs,): the sum of `signs` × `vectors[i]` × `vectors[j]` for each i in `first` and j in `second`."""
    products = np.empty(len(first), np.float32)
    for pair in range(len(first)):
        left, right, total = vectors[first[pair]], vectors[second[pair]], np.float32(0)
        for column in range(len(signs)):
            total += signs[column] * left[column] * right[column]
        products[pair] = total
    return products


@dataclass(frozen=True)
class TrackGraph:
    """The score of tracks i and j is the sum of `signs` × `vectors[i]` × `vectors[j]`.

    Between references, its median is 0 and its 90th percentile about 1.

    Attributes:
        vectors: (tracks, dim + 2).
        signs: A factor for each column.
        edges: (edges, 2) tracks, the lower index first.
        levels: (tracks,) distances to the nearest references.
        densities: (tracks,) the log of the level over the same distance among all tracks.
        references: Indices of tracks.
        spread: The unit of the scores, as a share of the levels.
    """

    vectors: np.ndarray
    signs: np.ndarray
    edges: np.ndarray
    levels: np.ndarray
    densities: np.ndarray
    references: np.ndarray
    spread: float

    @classmethod
    def from_codes(
        cls, codes: np.ndarray, cameras: np.ndarray, groups: np.ndarray, edges: np.ndarray | None = None
    ) -> TrackGraph:
        """From (tracks, dim) codes of unit length, and each track's camera and presumed person."""
        references = select_references(groups)
        codes = centre_cameras(codes, cameras, references)
        if edges is None:
            edges = _list_edges(codes, references, groups)

        levels = compute_levels(codes, references)
        densities = np.log(levels / compute_levels(codes, select_references(np.arange(len(codes)))))
        weights = levels[:, None] ** -0.5
        sample = references[sample_indices(len(references), 400)]
        scores = 1 - (1 - codes[sample] @ codes[sample].T) * weights[sample] * weights[sample].T
        scores = scores[np.triu_indices(len(sample), 1)]
        median, upper = np.quantile(scores, [0.5, 0.9]) if len(scores) else (0, 0)
        trust = (len(references) - 1) / (len(references) - 1 + PRIOR_REFERENCES)
        median, spread = trust * median, float(trust * (upper - median) + (1 - trust) * DEFAULT_SPREAD)

        vectors = np.hstack([codes * weights, weights, np.ones_like(weights)])
        signs = np.append(np.ones(codes.shape[1]), [-1, 1 - median]) / spread
        return cls(vectors, signs.astype(np.float32), edges, levels, densities, references, spread)

    def compute_scores(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the (pairs,) scores between the tracks in `first` and those in `second`."""
        return compute_pair_products(self.vectors, self.signs, first, second)


def select_references(groups: np.ndarray) -> np.ndarray:
    """Return a fixed sample of the tracks, with at most MAX_GROUP_REFERENCES of each group."""
    shuffled = np.random.default_rng(0).permutation(len(groups))
    by_group = shuffled[np.argsort(groups[shuffled], kind="stable")]
    ranks = np.arange(len(groups)) - np.searchsorted(groups[by_group], groups[by_group])
    references = np.sort(by_group[ranks < MAX_GROUP_REFERENCES])
    return references[sample_indices(len(references), MAX_REFERENCES)]


def centre_cameras(codes: np.ndarray, cameras: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return the codes at unit length, less their camera's mean reference. A mean of few tracks is shrunk."""
    site_mean = _compute_trust(len(references)) * codes[references].mean(axis=0)
    counts = np.bincount(cameras[references], minlength=cameras.max() + 1)[:, None]
    sums = compute_group_sums(codes[references] - site_mean, cameras[references], len(counts))
    means = site_mean + _compute_trust(counts) * sums / counts.clip(1)
    return l2_normalise(codes - means.astype(np.float32)[cameras])


def _compute_trust(counts: np.ndarray | int) -> np.ndarray:
    return np.square(counts) / (np.square(counts) + CAMERA_MEAN_REFERENCES**2)


def compute_levels(codes: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return (tracks,) mean distances to the nearest references. The very nearest may be the same person."""
    other_count = len(references) - 1
    start, stop = min(LEVEL_RANKS[0], other_count // 2), min(LEVEL_RANKS[1], other_count)
    totals, reference_codes = np.zeros(len(codes), np.float32), codes[references]
    for part in iterate_chunks(len(codes), len(references), 1 << 21):
        distances = 1 - codes[part] @ reference_codes.T
        distances[np.arange(part.start, part.stop)[:, None] == references] = np.inf
        totals[part] = np.sort(np.partition(distances, stop, axis=1)[:, :stop], axis=1)[:, start:].sum(axis=1)
    prior_count = PRIOR_REFERENCES / len(references)
    return ((totals + prior_count) / (stop - start + prior_count)).astype(np.float32)


def _list_edges(codes: np.ndarray, references: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Edges within groups and between references connect a person whose tracks fill their own neighbours."""
    leaders = np.unique(groups, return_index=True)[1]
    pairs = [
        find_neighbour_pairs(codes, NEIGHBOUR_COUNT),
        references[find_neighbour_pairs(codes[references], REFERENCE_NEIGHBOUR_COUNT)],
        np.column_stack([np.arange(len(codes)), leaders[groups]]),
    ]
    first, second = np.sort(np.concatenate(pairs), axis=1).T
    keys = np.unique((first * len(codes) + second)[first != second], sorted=True)
    return np.column_stack(np.divmod(keys, len(codes))).astype(np.int32)
