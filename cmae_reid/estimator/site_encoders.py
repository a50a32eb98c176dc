"""The fitted encoders of a site: a shared projection, with a mean and a map for each camera."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from cmae_reid.arrays import format_label, iterate_chunks, l2_normalise, validate_matrix
from cmae_reid.data.labels import normalise_camera_name
from cmae_reid.errors import InputError
from cmae_reid.estimator.encoders import Encoders, Normaliser, PostProcessing, attach_model_id, compute_model_id
from cmae_reid.estimator.hubness import Hubness
from cmae_reid.serialization.schema import SiteEncodersState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CameraNormaliser:
    """A `Normaliser` with one of the (cameras + 1, width) `means` for each camera. The last is the whole site's."""

    means: np.ndarray
    blocks: list[int]

    @property
    def block_lengths(self) -> list[float]:
        """Every block has the same share of a unit length."""
        return [len(self.blocks) ** -0.5] * len(self.blocks)

    def __call__(self, features: np.ndarray, cameras: np.ndarray) -> np.ndarray:
        normalised = np.empty(features.shape, np.float32)
        for camera in np.unique(cameras):
            rows = np.flatnonzero(cameras == camera)
            normalised[rows] = Normaliser(self.means[camera], self.blocks, self.block_lengths)(features[rows])
        return normalised


def apply_camera_maps(codes: np.ndarray, maps: np.ndarray, cameras: np.ndarray) -> np.ndarray:
    """Return the (n, dim) codes, each multiplied by its camera's (dim, dim) map, at unit length."""
    mapped = np.empty_like(codes)
    for camera in np.unique(cameras):
        mapped[cameras == camera] = codes[cameras == camera] @ maps[camera]
    return l2_normalise(mapped)


@dataclass(frozen=True)
class SiteEncoders(Encoders):
    """Maps features to codes of unit length. Gallery entries and probes differ only by the hub penalty.

    Attributes:
        cameras: Their names. The index after the last stands for any other camera, which gets the shared encoder.
        projection: (width, learnt values).
        maps: (cameras + 1, learnt values, learnt values).
        embedding_weight: The length of the first block, appended to the learnt values, whose length is 1. 0 omits it.
    """

    cameras: list[str] = field()  # Without the protocol's default.
    normaliser: CameraNormaliser
    projection: np.ndarray
    maps: np.ndarray
    embedding_weight: float
    hubness: Hubness | None = None
    _reported_cameras: set[str | None] = field(default_factory=set, init=False, repr=False, compare=False)

    is_symmetric = True

    @property
    def width(self) -> int:
        return len(self.projection)

    @property
    def dim(self) -> int:
        embedding_width = self.normaliser.blocks[0] if self.embedding_weight else 0
        return self.projection.shape[1] + embedding_width + (1 if self.hubness else 0)

    @property
    def hub_columns(self) -> list[int]:
        return [self.dim - 1] if self.hubness else []

    @cached_property
    def model_id(self) -> str:
        return compute_model_id(self.projection, self.normaliser.means, np.array([self.embedding_weight]))

    @property
    def postprocessing(self) -> PostProcessing:
        return PostProcessing(unit_length=True, hubness=self.hubness)

    def find_cameras(self, camids: Sequence[object]) -> np.ndarray:
        """Return the (n,) index of each camera. An unknown camera is logged once."""
        known = {name: index for index, name in enumerate(self.cameras)}
        names, indices = list(map(format_label, camids)), {}
        for name in dict.fromkeys(names):
            indices[name] = known.get(normalise_camera_name(name or ""), len(known))
            if indices[name] == len(known) and name not in self._reported_cameras:
                self._reported_cameras.add(name)
                subject = "Images without a camera get" if name is None else f"Camera {name} is new, so it gets"
                log.warning(f"{subject} the shared encoder. The model's cameras are {', '.join(self.cameras[:20])}.")
        return np.array([indices[name] for name in names], np.int64)

    def project_features(self, rows: Any, cameras: np.ndarray | None = None) -> np.ndarray:
        """Return the codes of (n, width) features from (n,) camera indices, before `postprocessing`."""
        rows = validate_matrix(rows, "features", self.width)
        cameras = np.full(len(rows), len(self.cameras)) if cameras is None else cameras
        if len(cameras) != len(rows):
            raise InputError(f"camid has {len(cameras)} values for {len(rows)} rows. Give one, or one for each row.")
        codes = np.empty((len(rows), self.dim - (1 if self.hubness else 0)), np.float32)
        learnt_width = self.projection.shape[1]
        for part in iterate_chunks(*rows.shape):
            normalised = self.normaliser(rows[part], cameras[part])
            codes[part, :learnt_width] = apply_camera_maps(normalised @ self.projection, self.maps, cameras[part])
            if self.embedding_weight:
                embeddings = l2_normalise(normalised[:, : self.normaliser.blocks[0]])
                codes[part, learnt_width:] = self.embedding_weight * embeddings
        return codes

    def encode_gallery(self, rows: Any, bridge: Any = None, cameras: np.ndarray | None = None) -> np.ndarray:
        codes = self.postprocessing.apply_to_gallery(self.project_features(rows, cameras))
        return attach_model_id(codes, self.model_id)

    def encode_probe(self, rows: Any, cameras: np.ndarray | None = None) -> np.ndarray:
        return attach_model_id(self.postprocessing.apply_to_probes(self.project_features(rows, cameras)), self.model_id)

    def verify_codes(self, codes: np.ndarray, is_gallery: bool) -> bool:
        return self.postprocessing.verify_codes(codes, is_gallery)

    def to_state(self) -> SiteEncodersState:
        return {
            "cameras": self.cameras,
            "means": self.normaliser.means,
            "blocks": self.normaliser.blocks,
            "projection": self.projection,
            "maps": self.maps,
            "embedding_weight": self.embedding_weight,
            "hubness": self.hubness.to_state() if self.hubness else None,
        }

    @classmethod
    def from_state(cls, state: SiteEncodersState) -> SiteEncoders:
        return cls(
            state["cameras"],
            CameraNormaliser(state["means"], state["blocks"]),
            state["projection"],
            state["maps"],
            state["embedding_weight"],
            Hubness.from_state(state["hubness"]) if state["hubness"] else None,
        )
