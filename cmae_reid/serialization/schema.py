"""The schema of a saved model. Its keys are part of the file format: they never change when a field is renamed.

A file has the part "model" and, if a `Matcher` wrote it, the part "matcher". Each class converts itself to and from its
record here in `to_state` and `from_state`. `legacy_formats` migrates older records to this schema.
"""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np


class NormaliserState(TypedDict):
    mean: np.ndarray
    blocks: list[int]
    lengths: list[float]


class QuantisedProjectionState(TypedDict):
    levels: np.ndarray
    steps: np.ndarray


class PostProcessingState(TypedDict):
    blend: float
    unit_length: bool
    max_length: float


class HubnessState(TypedDict):
    weight: float
    crowd: np.ndarray


class EncodersState(TypedDict):
    gallery_normaliser: NormaliserState
    bridge_normaliser: NormaliserState
    probe_normaliser: NormaliserState
    gallery_projection: np.ndarray | QuantisedProjectionState
    probe_projection: np.ndarray | QuantisedProjectionState
    finish: PostProcessingState
    hubness: HubnessState | None
    model_id: str


class FusedPartState(TypedDict):
    encoders: EncodersState
    start: int
    weight: float


class FusedEncodersState(TypedDict):
    experts: list[FusedPartState]
    width: int


class PlainEncodersState(TypedDict):
    width: int


class SiteEncodersState(TypedDict):
    cameras: list[str]
    means: np.ndarray
    blocks: list[int]
    projection: np.ndarray
    maps: np.ndarray
    embedding_weight: float
    hubness: HubnessState | None


class ModelState(TypedDict):
    """The part "model": the estimator's arguments, its selected parameters, its solver's details and its encoders."""

    given: dict[str, Any]
    used: dict[str, Any]
    details: dict[str, np.ndarray]
    encoders: EncodersState | FusedEncodersState | PlainEncodersState | SiteEncodersState


class PreprocessingState(TypedDict):
    size: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]
    bgr: bool
    channels_last: bool


class InsertionPointState(TypedDict):
    name: str
    shape: Sequence[int]
    tokens: bool


class GraphState(TypedDict):
    definition: np.ndarray
    weights: np.ndarray | None
    preprocessing: PreprocessingState
    cuts: list[InsertionPointState]


class AdapterState(TypedDict):
    cut: InsertionPointState
    pointwise: np.ndarray
    bias: np.ndarray
    basis: np.ndarray | None
    spatial: np.ndarray | None
    dilation: int
    rectify: bool


class AdapterSetState(TypedDict):
    area: float
    limit: float
    adapters: list[AdapterState]


class CameraAdapterState(TypedDict):
    cut: InsertionPointState
    scales: np.ndarray
    offsets: np.ndarray


class CheckpointState(TypedDict):
    architecture: str
    weights: dict[str, np.ndarray]


class BackboneState(TypedDict):
    graph: GraphState | None
    sets: list[AdapterSetState]
    stripes: int
    checkpoint: CheckpointState | None
    preprocessing: PreprocessingState | None
    camera_adapters: list[CameraAdapterState]
    precision: str


class ExtractorState(TypedDict):
    specs: list[dict[str, Any]]
    states: list[dict[str, Any]]
    backbone: BackboneState | None


class BridgeState(TypedDict):
    scales: list[float]
    areas: list[float]
    jpeg: dict[str, Any] | None
    enlargement: float


class TrueMatchesState(TypedDict):
    """A view is a camera and a size class, each of which may be null."""

    probe_view: Sequence[Any]
    entry_views: Sequence[Sequence[Any]]
    people: np.ndarray
    distances: np.ndarray
    is_returning: bool


class TransitTimesState(TypedDict):
    camera_count: int
    keys: np.ndarray
    ratios: np.ndarray
    share: float


class MatcherState(TypedDict):
    """The part "matcher": the feature extractor, and the calibration data for thresholds and recall."""

    extractor: ExtractorState | None
    bridging: BridgeState | None
    true_matches: list[TrueMatchesState]
    probe_codes: np.ndarray
    origin: dict[str, str]
    has_training_codes: bool
    transit_times: TransitTimesState | None
    training_filter: np.ndarray | None


class QuantiserState(TypedDict):
    """The approximate index of a gallery file."""

    mean: np.ndarray
    code_axes: np.ndarray
    probe_axes: np.ndarray
    length_weight: float
    mean_length: float
    centres: np.ndarray
    places: np.ndarray
    codebook: np.ndarray


class SearchParametersState(TypedDict):
    """The gallery setting "effort"."""

    lists: int
    shortlist: int
    recall: float
    entries: int
    deeper: list[list[int]]
