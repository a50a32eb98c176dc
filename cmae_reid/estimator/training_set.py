"""The three sets of training rows, with the moments that every solver shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cmae_reid.arrays import Labels, encode_labels, require_both, validate_array, validate_matrix
from cmae_reid.errors import InputError
from cmae_reid.estimator.encoders import validate_bridges
from cmae_reid.estimator.linalg import (
    LazyRows,
    Rows,
    Scatter,
    compute_cross_moment,
    compute_second_moment,
    compute_top_eigenpairs,
    select_rows,
)
from cmae_reid.estimator.pairs import (
    EncodedLabels,
    PairWeights,
    compute_track_scatter,
    find_matching_pairs,
    find_non_matching_pairs,
)


class RowIndices(NamedTuple):
    """A subset of a training set, as the indices of its gallery rows and of its probe rows."""

    gallery: np.ndarray
    probe: np.ndarray


def encode_domain_labels(
    counts: tuple[int, int],
    ids: Sequence[Labels | None],
    cams: Sequence[Labels | None],
    tracks: Sequence[Labels | None],
) -> tuple[EncodedLabels, EncodedLabels]:
    """Encode a user's labels as integers. Each argument is a pair: for the gallery, and for the probes."""
    people = encode_labels(gallery_ids=(ids[0], counts[0]), probe_ids=(ids[1], counts[1]))
    cameras = encode_labels(gallery_cams=(cams[0], counts[0]), probe_cams=(cams[1], counts[1]))
    (gallery_tracks,) = encode_labels(gallery_tracks=(tracks[0], counts[0]))
    (probe_tracks,) = encode_labels(probe_tracks=(tracks[1], counts[1]))
    return EncodedLabels(people[0], cameras[0], gallery_tracks), EncodedLabels(people[1], cameras[1], probe_tracks)


@dataclass(frozen=True)
class TrainingSet:
    """Rows and labels. Each moment is computed on first use, and cached for every candidate.

    Attributes:
        gallery: (n, width).
        bridges: Each (n, width). Row i is gallery row i in the probes' domain.
        probe: (m, width), where m may be 0.
        heights: (width,) or None: each feature's vertical position, from 0 at the top to 1, or NaN.
        preprocessing_cache: The latest result of `preprocess_training_set`, reused by the next estimator.
    """

    gallery: Rows
    bridges: list[Rows]
    probe: Rows
    gallery_labels: EncodedLabels
    probe_labels: EncodedLabels
    heights: np.ndarray | None = None
    preprocessing_cache: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_arrays(
        cls,
        gallery: Any,
        bridge: Any,
        probe: Any = None,
        gallery_ids: Labels | None = None,
        probe_ids: Labels | None = None,
        gallery_cams: Labels | None = None,
        probe_cams: Labels | None = None,
        heights: Any = None,
        gallery_tracks: Labels | None = None,
        probe_tracks: Labels | None = None,
    ) -> TrainingSet:
        """Validate a user's arrays and labels, which `CMAE.fit` documents, and create a training set."""
        gallery = validate_matrix(gallery, "gallery")
        if len(gallery) < 2:
            raise InputError(f"Too few gallery rows: {len(gallery)}. Give at least 2.")
        if probe is not None:
            require_both(gallery_ids=gallery_ids, probe_ids=probe_ids)
        require_both(gallery_cams=gallery_cams, probe_cams=probe_cams)
        probe = gallery[:0] if probe is None else validate_matrix(probe, "probe", gallery.shape[1])
        labels = encode_domain_labels(
            (len(gallery), len(probe)),
            (gallery_ids, probe_ids),
            (gallery_cams, probe_cams),
            (gallery_tracks, probe_tracks),
        )
        if heights is not None:
            heights = validate_array(heights, "heights")
            if heights.shape != gallery.shape[1:] or ((heights < 0) | (heights > 1)).any():
                raise InputError(f"heights must hold, for each of {gallery.shape[1]} features, 0 to 1 or NaN.")
        return cls(gallery, [*validate_bridges(bridge, gallery)], probe, *labels, heights)

    @property
    def width(self) -> int:
        return self.gallery.shape[1]

    @property
    def sets(self) -> list[Rows]:
        return [self.gallery, *self.bridges, self.probe]

    @property
    def row_count(self) -> int:
        return sum(map(len, self.sets))

    def pair_with_sets[Item](self, items: Sequence[Item]) -> list[tuple[Rows, Item]]:
        """Pair each of `sets` with one of three `items`: for the gallery, for all the bridges and for the probes."""
        gallery, bridge, probe = items
        return list(zip(self.sets, [gallery, *[bridge] * len(self.bridges), probe], strict=True))

    def with_sets(self, sets: Sequence[Rows]) -> TrainingSet:
        """Return the same labels with other features, `sets`: the gallery, each bridge and the probes."""
        return TrainingSet(sets[0], list(sets[1:-1]), sets[-1], self.gallery_labels, self.probe_labels)

    def select_rows(self, selected: RowIndices) -> TrainingSet:
        """Return the `selected` rows, without copying them."""
        return replace(
            self,
            gallery=select_rows(self.gallery, selected.gallery),
            bridges=[select_rows(bridge, selected.gallery) for bridge in self.bridges],
            probe=select_rows(self.probe, selected.probe),
            gallery_labels=self.gallery_labels[selected.gallery],
            probe_labels=self.probe_labels[selected.probe],
        )

    def select_columns(self, selected: slice) -> TrainingSet:
        """Return the same rows with only the `selected` features, without copying them."""
        width = len(range(self.width)[selected])
        narrow = self.with_sets([LazyRows(rows, lambda part: part[:, selected], width) for rows in self.sets])
        return narrow if self.heights is None else replace(narrow, heights=self.heights[selected])

    def convert_to_tracks(self) -> TrainingSet:
        """Return a copy whose labels are track ids, valid within their own domain only."""
        return replace(
            self,
            gallery_labels=self.gallery_labels.convert_to_tracks(),
            probe_labels=self.probe_labels.convert_to_tracks(),
        )

    @property
    def has_heights(self) -> bool:
        """Whether any feature has a vertical position, as hand-crafted descriptors do and embeddings do not."""
        return self.heights is not None and bool(np.isfinite(self.heights).any())

    @property
    def has_tracks(self) -> bool:
        """Whether any two rows of one domain are known to show one person."""
        return self.gallery_labels.has_groups or self.probe_labels.has_groups

    @cached_property
    def pairs(self) -> PairWeights:
        """The matching pairs."""
        return find_matching_pairs(self.gallery_labels, self.probe_labels)

    @cached_property
    def paired_identities(self) -> np.ndarray:
        """The identities that have at least one matching pair."""
        return np.unique(self.gallery_labels.pids[self.pairs.gallery_weights > 0])

    @cached_property
    def gallery_moment(self) -> np.ndarray:
        """The (width, width) second moment of the gallery rows."""
        return compute_second_moment(self.gallery)

    @cached_property
    def probe_moment(self) -> np.ndarray:
        return compute_second_moment(self.probe)

    @cached_property
    def bridge_scatter(self) -> Scatter:
        """The scatter of each gallery row paired with its bridge row, averaged over the bridges."""
        low = np.mean([compute_second_moment(bridge) for bridge in self.bridges], axis=0)
        cross = np.mean([compute_cross_moment(self.gallery, bridge) for bridge in self.bridges], axis=0)
        return Scatter(self.gallery_moment, low, cross, len(self.gallery))

    @cached_property
    def matching_scatter(self) -> Scatter:
        return self.pairs.compute_scatter(self.gallery, self.probe)

    @cached_property
    def non_matching_scatter(self) -> Scatter:
        return find_non_matching_pairs(self.gallery_labels, self.probe_labels).compute_scatter(self.gallery, self.probe)

    @cached_property
    def track_scatter(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean scatter of one person's rows about their mean, in the gallery and among the probes."""
        return compute_track_scatter(self.gallery, self.gallery_labels), compute_track_scatter(
            self.probe, self.probe_labels
        )

    @property
    def total_moment(self) -> np.ndarray:
        """The sum of the gallery, bridge and probe second moments."""
        return self.gallery_moment + self.bridge_scatter.low + self.probe_moment

    @cached_property
    def principal_directions(self) -> np.ndarray:
        """The directions that the rows span, as orthonormal columns, by descending variance."""
        return compute_top_eigenpairs(self.total_moment)[1]
