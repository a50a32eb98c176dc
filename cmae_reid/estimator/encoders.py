"""Fitted encoders, which need only NumPy: a coupled pair, a fusion of pairs, or plain features.

A large projection is saved at one byte per weight.

The weights are rounded when the model is fitted, so a model gives the same codes before and after it is saved. Each
row has its own step, a power of two, which makes the rounded weights exact in single precision.
"""

import hashlib
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from cmae_reid.arrays import CACHE_CHUNK_SIZE, Codes, iterate_chunks, l2_normalise, validate_array, validate_matrix
from cmae_reid.errors import InputError
from cmae_reid.estimator.hubness import Hubness, mix_cohort, remix_codes
from cmae_reid.serialization.schema import (
    EncodersState,
    FusedEncodersState,
    NormaliserState,
    PlainEncodersState,
    QuantisedProjectionState,
)

CODE_TOLERANCE = 0.05  # Relative to one code value. Half precision stays within it.


def compute_median_norm(rows: np.ndarray) -> float:
    """Return the median L2 norm of (n, dim) codes."""
    return float(np.median(np.linalg.norm(np.asarray(rows), axis=1)))


def validate_bridges(bridge: Any, gallery: np.ndarray) -> list[np.ndarray]:
    """One bridge or several, each checked to match the gallery row for row."""
    if isinstance(bridge, list | tuple) and all(getattr(rows, "ndim", 0) == 2 for rows in bridge):
        arrays = bridge  # Stacking them would copy them.
    else:
        array = validate_array(bridge, "bridge")
        arrays = list(array) if array.ndim == 3 else [array]
    bridges = [validate_matrix(rows, "bridge") for rows in arrays]
    if (shapes := {rows.shape for rows in bridges}) != {gallery.shape}:
        raise InputError(f"bridge has shape {list(shapes)} and gallery {gallery.shape}. Give one row per gallery row.")
    return bridges


@dataclass(frozen=True)
class Normaliser:
    """Subtracts one set's (width,) training mean, then scales each of `blocks` to its entry of `lengths`."""

    mean: np.ndarray
    blocks: list[int]
    lengths: list[float]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        normalised = np.empty(rows.shape, np.float32)
        edges = list(pairwise(np.cumsum([0, *self.blocks])))
        for part in iterate_chunks(len(rows), rows.shape[1], CACHE_CHUNK_SIZE):
            centred = np.subtract(rows[part], self.mean, out=normalised[part])
            for (start, end), length in zip(edges, self.lengths, strict=True):
                block = centred[:, start:end]
                block *= length / np.maximum(np.sqrt(np.vecdot(block, block)), 1e-30)[:, None]
        return normalised

    def to_state(self) -> NormaliserState:
        return {"mean": self.mean, "blocks": self.blocks, "lengths": self.lengths}

    @classmethod
    def from_state(cls, state: NormaliserState) -> Normaliser:
        return cls(state["mean"], state["blocks"], state["lengths"])

    def project_features(self, rows: np.ndarray, projection: np.ndarray) -> np.ndarray:
        """(n, dim): the (n, width) rows, normalised, times the (width, dim) projection."""
        projected = np.empty((len(rows), projection.shape[1]), np.float32)
        for part in iterate_chunks(*rows.shape):
            projected[part] = np.dot(self(rows[part]), projection)  # For one row, matmul would keep the GIL.
        return projected


@dataclass(frozen=True)
class PostProcessing:
    """What turns projected rows into codes, in this order.

    Attributes:
        blend: The share of a gallery code that comes from its bridge row, projected as a probe.
        unit_length: Whether codes are scaled to length 1.
        max_length: Otherwise, a longer code is scaled down to this, unless it is 0. The people in a fit get longer
            codes than unseen people, who would then lie nearer to everybody.
        hubness: The penalty for hubs, which adds one value to the code.
    """

    blend: float = 0.0
    unit_length: bool = False
    max_length: float = 0.0
    hubness: Hubness | None = None

    def apply_to_gallery(self, projected: np.ndarray, bridge: np.ndarray | None = None) -> np.ndarray:
        """Return (n, dim) gallery codes from their projections. The hub penalty adds a column."""
        if bridge is not None:
            projected = (1 - self.blend) * projected + self.blend * bridge
        codes = self._scale_codes(projected)
        return np.column_stack([codes, np.sqrt(self.hubness.compute_penalties(codes))]) if self.hubness else codes

    def apply_to_probes(self, projected: np.ndarray) -> np.ndarray:
        """Return (n, dim) probe codes from their projections. The hub penalty adds a column of zeros."""
        codes = self._scale_codes(projected)
        return np.pad(codes, [(0, 0), (0, 1)]) if self.hubness else codes

    def verify_codes(self, codes: np.ndarray, is_gallery: bool) -> bool:
        """Return whether (n, dim) rows are provably codes: their last value is the hub penalty of the others."""
        if not self.hubness:
            return False
        expected = self.apply_to_gallery(codes[:, :-1]) if is_gallery else self.apply_to_probes(codes[:, :-1])
        return bool(
            np.linalg.norm(codes - expected) <= CODE_TOLERANCE * np.linalg.norm(expected) / codes.shape[1] ** 0.5
        )

    def with_hubness(self, weight: float, projected_probes: np.ndarray, groups: np.ndarray) -> PostProcessing:
        """The same, with a penalty that is measured on these training probes. `groups` says who is who."""
        return replace(self, hubness=Hubness(weight, mix_cohort(self._scale_codes(projected_probes), groups)))

    def _scale_codes(self, projected: np.ndarray) -> np.ndarray:
        if self.unit_length:
            return l2_normalise(projected)
        if self.max_length:
            return projected / np.maximum(np.linalg.norm(projected, axis=1, keepdims=True) / self.max_length, 1)
        return projected


@dataclass(frozen=True)
class Encoders:
    """Features in, codes out. The projections are (width, code values)."""

    gallery_normaliser: Normaliser
    bridge_normaliser: Normaliser
    probe_normaliser: Normaliser
    gallery_projection: np.ndarray
    probe_projection: np.ndarray
    postprocessing: PostProcessing
    model_id: str

    @property
    def width(self) -> int:
        """The number of features in a row."""
        return len(self.probe_projection)

    @property
    def dim(self) -> int:
        """The number of values in a code."""
        return self.probe_projection.shape[1] + (1 if self.postprocessing.hubness else 0)

    @property
    def hub_columns(self) -> list[int]:
        """The indices of the code values that hold a hub penalty."""
        return [self.dim - 1] if self.postprocessing.hubness else []

    @property
    def uses_bridge(self) -> bool:
        """Whether gallery codes gain from their bridge rows."""
        return self.postprocessing.blend > 0

    def encode_gallery(self, rows: Any, bridge: Any = None) -> np.ndarray:
        """(n, dim) codes of (n, width) rows. `bridge` is (n, width), or (k, n, width) for several."""
        rows = validate_matrix(rows, "gallery", self.width)
        bridges = [] if bridge is None else validate_bridges(bridge, rows)
        projected_bridge = None
        if bridges and self.uses_bridge:
            projections = [self.bridge_normaliser.project_features(bridge, self.probe_projection) for bridge in bridges]
            projected_bridge = np.mean(projections, axis=0)
        projected = self.gallery_normaliser.project_features(rows, self.gallery_projection)
        return attach_model_id(self.postprocessing.apply_to_gallery(projected, projected_bridge), self.model_id)

    def encode_probe(self, rows: Any) -> np.ndarray:
        """(n, dim) codes of (n, width) rows."""
        projected = self.probe_normaliser.project_features(
            validate_matrix(rows, "probe", self.width), self.probe_projection
        )
        return attach_model_id(self.postprocessing.apply_to_probes(projected), self.model_id)

    def remix_cohort(self) -> Encoders:
        """Return the same encoders with each code of the hub cohort mixed with other people's."""
        if not (hubness := self.postprocessing.hubness):
            return self
        return replace(
            self,
            postprocessing=replace(self.postprocessing, hubness=replace(hubness, cohort=remix_codes(hubness.cohort))),
        )

    def to_state(self) -> EncodersState:
        postprocessing = self.postprocessing
        return {
            "gallery_normaliser": self.gallery_normaliser.to_state(),
            "bridge_normaliser": self.bridge_normaliser.to_state(),
            "probe_normaliser": self.probe_normaliser.to_state(),
            "gallery_projection": pack_projection(self.gallery_projection),
            "probe_projection": pack_projection(self.probe_projection),
            "finish": {
                "blend": postprocessing.blend,
                "unit_length": postprocessing.unit_length,
                "max_length": postprocessing.max_length,
            },
            "hubness": postprocessing.hubness.to_state() if postprocessing.hubness else None,
            "model_id": self.model_id,
        }

    @classmethod
    def from_state(cls, state: EncodersState) -> Encoders:
        postprocessing, hubness = state["finish"], state["hubness"]
        return cls(
            Normaliser.from_state(state["gallery_normaliser"]),
            Normaliser.from_state(state["bridge_normaliser"]),
            Normaliser.from_state(state["probe_normaliser"]),
            unpack_projection(state["gallery_projection"]),
            unpack_projection(state["probe_projection"]),
            PostProcessing(
                postprocessing["blend"],
                postprocessing["unit_length"],
                postprocessing["max_length"],
                Hubness.from_state(hubness) if hubness else None,
            ),
            state["model_id"],
        )


def check_raw_features_allowed(requires_adapters: bool) -> None:
    """Raise an `InputError` if the encoders were fitted on features that went through a backbone's adapters."""
    if requires_adapters:
        raise InputError(
            "This model has adapters inside its backbone, so it cannot encode raw features. Give images to its "
            "Matcher, ProbeEncoder or GalleryEncoder, or fit the stage with `cmae.adapters False`."
        )


def attach_model_id(values: np.ndarray, model_id: str | None) -> Codes:
    """The values as codes that remember their model."""
    codes = values.view(Codes)
    codes.model_id = model_id
    return codes


def compute_model_id(*arrays: np.ndarray) -> str:
    """A name for a model. Every weight depends on all of the training rows, so a sample of them tells models apart."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array[:: len(array) // 1024 + 1]).data)
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class FusedPart:
    """Encoders of the columns from `start` on. Their squared distances count `weight` times."""

    encoders: Encoders
    start: int
    weight: float

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.encoders.width)


@dataclass(frozen=True)
class FusedEncoders:
    """Concatenates its parts' codes, so that their weighted squared distances add up. Used like `Encoders`."""

    parts: list[FusedPart]
    width: int

    @property
    def dim(self) -> int:
        return sum(part.encoders.dim for part in self.parts)

    @property
    def hub_columns(self) -> list[int]:
        ends = np.cumsum([part.encoders.dim for part in self.parts]).tolist()
        return [end - 1 for end, part in zip(ends, self.parts, strict=True) if part.encoders.hub_columns]

    @property
    def uses_bridge(self) -> bool:
        return any(part.encoders.uses_bridge for part in self.parts)

    @property
    def model_id(self) -> str:
        return compute_model_id(*(np.array([f"{part.encoders.model_id} {part.weight}"]) for part in self.parts))

    def encode_gallery(self, rows: Any, bridge: Any = None) -> np.ndarray:
        """Return (n, dim) codes of (n, width) gallery features."""
        rows = validate_matrix(rows, "gallery", self.width)
        bridges = [] if bridge is None else validate_bridges(bridge, rows)
        codes = []
        for part in self.parts:
            own_bridges = [bridge[:, part.columns] for bridge in bridges]
            codes.append(part.encoders.encode_gallery(rows[:, part.columns], own_bridges or None))
        return self._fuse_codes(codes)

    def encode_probe(self, rows: Any) -> np.ndarray:
        """Return (n, dim) codes of (n, width) probe features."""
        rows = validate_matrix(rows, "probe", self.width)
        return self._fuse_codes([part.encoders.encode_probe(rows[:, part.columns]) for part in self.parts])

    def _fuse_codes(self, codes: list[np.ndarray]) -> np.ndarray:
        return attach_model_id(concatenate_codes(codes, [part.weight for part in self.parts]), self.model_id)

    def remix_cohort(self) -> FusedEncoders:
        return replace(self, parts=[replace(part, encoders=part.encoders.remix_cohort()) for part in self.parts])

    def to_state(self) -> FusedEncodersState:
        return {
            "experts": [
                {"encoders": part.encoders.to_state(), "start": part.start, "weight": part.weight}
                for part in self.parts
            ],
            "width": self.width,
        }


def concatenate_codes(codes: list[np.ndarray], weights: list[float]) -> np.ndarray:
    """Several (n, dim) codes as one, whose squared distances are the weighted sum of theirs."""
    return np.hstack([float(weight) ** 0.5 * part for part, weight in zip(codes, weights, strict=True)])


@dataclass(frozen=True)
class PlainEncoders:
    """The features as they are, compared by cosine."""

    width: int
    uses_bridge = False
    model_id = "plain"

    @property
    def dim(self) -> int:
        return self.width

    @property
    def hub_columns(self) -> list[int]:
        return []

    def encode_gallery(self, rows: Any, bridge: Any = None) -> np.ndarray:
        """Return the (n, width) features, L2-normalised."""
        return self.encode_probe(rows)

    def encode_probe(self, rows: Any) -> np.ndarray:
        """Return the (n, width) features, L2-normalised."""
        return l2_normalise(validate_matrix(rows, "features", self.width).astype(np.float32))

    def remix_cohort(self) -> PlainEncoders:
        return self

    def to_state(self) -> PlainEncodersState:
        return {"width": self.width}


MIN_QUANTISED_WEIGHTS = 4_000_000  # A smaller projection costs little as it is.
OFFSET = 128


def _compute_levels(projection: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The nearest whole numbers from −127 to 127, and each row's step as a column."""
    largest = np.abs(projection).max(axis=1, keepdims=True)
    steps = np.ldexp(np.float32(1), np.frexp(largest / 127.5)[1])
    return np.rint(projection / steps), steps


def quantise_if_large(projection: np.ndarray) -> np.ndarray:
    """The (width, dim) projection, changed in place to the nearest that `pack_projection` can hold in bytes."""
    if projection.size < MIN_QUANTISED_WEIGHTS:
        return projection
    for part in iterate_chunks(len(projection), projection.shape[1], CACHE_CHUNK_SIZE):
        np.multiply(*_compute_levels(projection[part]), out=projection[part])
    return projection


def pack_projection(projection: np.ndarray) -> np.ndarray | QuantisedProjectionState:
    """As bytes and steps if that loses nothing, and otherwise as it is."""
    levels, steps = _compute_levels(projection)
    if not np.array_equal(levels * steps, projection):
        return projection
    return {"levels": (levels + OFFSET).astype(np.uint8), "steps": steps}


def unpack_projection(saved: Any) -> np.ndarray:
    """The projection that `pack_projection` was given."""
    if isinstance(saved, np.ndarray):
        return saved
    projection = np.subtract(saved["levels"], OFFSET, dtype=np.float32)
    return np.multiply(projection, saved["steps"], out=projection)
