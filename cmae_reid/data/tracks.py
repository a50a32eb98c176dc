"""A site's samples as a table of tracks, and what is known about who they show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmae_reid.arrays import UNLABELLED, compute_group_means, encode_labels
from cmae_reid.data.labels import normalise_camera_name
from cmae_reid.data.samples import Sample, group_by_track


@dataclass(frozen=True)
class Tracks:
    """One row for each track. A sample without a track is a track by itself, named by its key.

    Attributes:
        names: The camera and the track, as the source spells them.
        camera_names: The cameras, in the spelling of `normalise_camera_name`, sorted.
        cameras: (tracks,) indices into `camera_names`.
        start_times, end_times: (tracks,) seconds since 1970, or NaN.
        labels: (tracks,) an index for each labelled person, or UNLABELLED.
        sample_tracks: (samples,) the track of each sample.
    """

    names: list[tuple[str, str]]
    camera_names: list[str]
    cameras: np.ndarray
    start_times: np.ndarray
    end_times: np.ndarray
    labels: np.ndarray
    sample_tracks: np.ndarray

    @classmethod
    def from_samples(cls, samples: Sequence[Sample]) -> Tracks:
        """Group samples that all have a camera."""
        groups = group_by_track(samples)
        names, pids = [], []
        sample_tracks = np.empty(len(samples), np.int64)
        start_times, end_times = np.full((2, len(groups)), np.nan)
        for track, rows in enumerate(groups):
            members = [samples[row] for row in rows]
            sample_tracks[rows] = track
            names.append((members[0].camid or "", members[0].track or members[0].key))
            pids.append(next((member.pid for member in members if member.pid is not None), None))
            if times := [member.time for member in members if member.time is not None]:
                start_times[track], end_times[track] = min(times), max(times)
        camera_names, cameras = np.unique([normalise_camera_name(camid) for camid, _ in names], return_inverse=True)
        (labels,) = encode_labels(pid=(pids, len(pids)))
        return cls(names, camera_names.tolist(), cameras, start_times, end_times, labels, sample_tracks)

    def __len__(self) -> int:
        return len(self.cameras)

    @property
    def times(self) -> np.ndarray:
        """The (tracks,) middle of each track."""
        return (self.start_times + self.end_times) / 2

    @property
    def sample_cameras(self) -> np.ndarray:
        """The (samples,) camera index of each sample."""
        return self.cameras[self.sample_tracks]

    def compute_means(self, codes: np.ndarray) -> np.ndarray:
        """Return the (tracks, dim) means of the samples' (samples, dim) codes."""
        return compute_group_means(codes, self.sample_tracks)

    def are_simultaneous(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return whether each pair of tracks overlaps in time on one camera, and so shows two people."""
        latest_start = np.maximum(self.start_times[first], self.start_times[second])
        earliest_end = np.minimum(self.end_times[first], self.end_times[second])
        return (self.cameras[first] == self.cameras[second]) & (latest_start <= earliest_end)

    def list_label_pairs(self) -> np.ndarray:
        """Return (pairs, 2) tracks that chain together all the tracks of each labelled person."""
        order = np.argsort(self.labels, kind="stable")
        pairs = np.column_stack([order[:-1], order[1:]])
        first_labels, second_labels = self.labels[pairs.T]
        return pairs[(first_labels == second_labels) & (first_labels != UNLABELLED)]
