"""Finding people who have so many tracks that those are all of one another's nearest neighbours.

A dense cluster is either such a person or a set of look-alikes, and only look-alikes may set a track's level. Each
large cluster of an average linkage by cosine is described, and a classifier says whether it is one person.
"""

from dataclasses import dataclass

import numpy as np
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from cmae_reid.arrays import sample_indices
from cmae_reid.data.tracks import Tracks
from cmae_reid.linking.classifier import Features, load_classifier
from cmae_reid.linking.track_codes import MIN_DISTANCE, TrackCodes
from cmae_reid.linking.track_graph import MAX_GROUP_REFERENCES

MAX_SAMPLED_TRACKS = 3000
MIN_ISOLATION = 1.1  # A candidate's nearest cluster is at least so many times as far as its own two halves.


@dataclass(frozen=True)
class DenseCluster:
    """Sampled tracks, the mean distance between their two halves, and that to the nearest other cluster."""

    members: np.ndarray
    height: float
    parent_height: float


@dataclass(frozen=True)
class FrequentPeople:
    """(tracks,) `groups` in which each frequent person is a group, and the `probabilities` that those are one person.

    Every other track is a group by itself.
    """

    groups: np.ndarray
    probabilities: np.ndarray

    def compute_pair_probabilities(self, pairs: np.ndarray) -> np.ndarray:
        """Return the probability of the group that holds both of each of the (pairs, 2) tracks, or 0."""
        first, second = pairs.T
        return np.where(self.groups[first] == self.groups[second], self.probabilities[first], 0)


def find_frequent_people(codes: TrackCodes, tracks: Tracks) -> FrequentPeople:
    """Return the largest dense clusters that are probably one person, with the unsampled tracks that lie in them."""
    groups, track_probabilities = np.arange(len(tracks)), np.zeros(len(tracks))
    if clusters := list_dense_clusters(codes.codes):
        probabilities = load_classifier("frequent").predict_probabilities(describe_clusters(codes, tracks, clusters))
        unsampled = np.setdiff1d(groups, clusters[-1].members)
        unsampled_codes = codes.codes[unsampled]
        for index in np.flatnonzero(probabilities > 0.5):  # A cluster comes after those inside it.
            cluster = clusters[index]
            is_near = 1 - unsampled_codes @ codes.codes[cluster.members].mean(axis=0) <= cluster.height
            members = np.append(cluster.members, unsampled[is_near])
            groups[members], track_probabilities[members] = len(tracks) + index, probabilities[index]
    return FrequentPeople(np.unique(groups, return_inverse=True)[1], track_probabilities)


def list_dense_clusters(codes: np.ndarray) -> list[DenseCluster]:
    """Return the large, isolated clusters of a sample of the (tracks, dim) codes, and the whole sample."""
    sample = sample_indices(len(codes), MAX_SAMPLED_TRACKS)
    if len(sample) <= MAX_GROUP_REFERENCES:
        return []
    merges = linkage(squareform(1 - codes[sample] @ codes[sample].T, checks=False).clip(1e-6), "average")
    nodes = {index: (sample[[index]], 0.0) for index in range(len(sample))}
    clusters = []
    for node, (first, second, height, _) in enumerate(merges, len(sample)):
        children = nodes.pop(int(first)), nodes.pop(int(second))
        for members, own_height in children:
            if len(members) > MAX_GROUP_REFERENCES and height >= MIN_ISOLATION * own_height:
                clusters.append(DenseCluster(members, own_height, height))
        nodes[node] = np.append(children[0][0], children[1][0]), height
    return [*clusters, DenseCluster(sample, merges[-1, 2], merges[-1, 2])]


def describe_clusters(codes: TrackCodes, tracks: Tracks, clusters: list[DenseCluster]) -> Features:
    """Return the features of the clusters, of which the last is the whole sample."""
    rows = [_describe_cluster(codes, tracks, cluster) for cluster in clusters]
    features = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    site_names = "size", "height", "distance", "nearest_distance", "crop_cosine"
    return {**features, **{f"site_{name}": features[name][-1] for name in site_names}}


def _describe_cluster(codes: TrackCodes, tracks: Tracks, cluster: DenseCluster) -> dict[str, float]:
    members = cluster.members
    in_time_order = members[np.lexsort((tracks.intervals.starts[members], tracks.intervals.clocks[members]))]
    sample = members[sample_indices(len(members), 64)]
    is_other = ~np.eye(len(sample), dtype=bool)
    distances = (1 - codes.codes[sample] @ codes.codes[sample].T).clip(MIN_DISTANCE)
    has_crops = codes.crop_counts[members] > 1
    within = codes.crop_cosines[members].sum() / max(has_crops.sum(), 1)
    across = ((1 - distances) * np.outer(codes.lengths[sample], codes.lengths[sample]))[is_other].mean()
    return {
        "size": np.log(len(members)),
        "height": np.log(cluster.height + MIN_DISTANCE),
        "isolation": np.log(cluster.parent_height / cluster.height),
        "distance": np.log(distances[is_other].mean()),
        "distance_spread": distances[is_other].std() / distances[is_other].mean(),
        "nearest_distance": np.log(np.where(is_other, distances, np.inf).min(axis=1).mean()),
        "crop_count": np.log(codes.crop_counts[members].clip(max=16)).mean(),
        "has_crops": has_crops.mean(),
        "crop_cosine": within,
        "crop_distance_ratio": has_crops.any() * np.log((1 + MIN_DISTANCE - across) / (1 + MIN_DISTANCE - within)),
        "cameras": np.log(min(len(np.unique(tracks.cameras[members])), 4)),
        "is_timed": np.isfinite(tracks.intervals.starts[members]).mean(),
        "overlaps": np.sqrt(tracks.are_simultaneous(in_time_order[:-1], in_time_order[1:]).mean()),
    }
