"""A backbone and any mix of descriptors, as weighted blocks of one row."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np

from cmae_reid.arrays import count_pixels
from cmae_reid.errors import InputError, validate_settings
from cmae_reid.features.base import Descriptor
from cmae_reid.parallel import BATCH_SIZE, GPU_BATCH_SIZE
from cmae_reid.serialization.schema import ExtractorState

if TYPE_CHECKING:
    from cmae_reid.backbones import Backbone
    from cmae_reid.features.cache import FeatureCache

Spec = str | Mapping[str, Any]
DEFAULT_DESCRIPTORS: tuple[Spec, ...] = ("gog", "stripes")
_BUILT_IN = {
    "elf": "elf:ELF",
    "gabor": "gabor:Gabor",
    "gog": "gog:GOG",
    "lomo": "lomo:LOMO",
    "stripes": "stripes:ColourStripes",
    "timm": "deep:TimmStages",
}


def _load_descriptor_class(name: object) -> type[Descriptor]:
    if name in _BUILT_IN:
        return resolve_name(f"cmae_reid.features.{_BUILT_IN[str(name)]}")
    from importlib.metadata import entry_points

    plugins = entry_points(group="cmae_reid.descriptors")
    if name not in plugins.names:
        raise InputError(f"There is no descriptor {name!r}. Use one of: {', '.join([*_BUILT_IN, *plugins.names])}.")
    return plugins[str(name)].load()


def validate_spec(spec: Spec) -> dict[str, Any]:
    """Return `spec` validated, with every option filled in. A descriptor's options are the arguments of its class."""
    from pydantic import ConfigDict, Field, PositiveFloat, conlist, create_model

    provided = {"name": spec} if isinstance(spec, str) else dict(spec)
    arguments = inspect.signature(_load_descriptor_class(str(provided.get("name")))).parameters
    options: dict[str, Any] = {
        name: (argument.annotation, Field() if argument.default is argument.empty else argument.default)
        for name, argument in arguments.items()
        if name != "state"
    }
    weight: Any = PositiveFloat | conlist(PositiveFloat, min_length=1), 1.0
    schema = create_model("Spec", __config__=ConfigDict(extra="forbid"), name=(str, ...), weight=weight, **options)
    return validate_settings(schema, provided, f"The descriptor {provided['name']}").model_dump(mode="json")


def _get_options(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in spec.items() if name not in ("name", "weight")}


def _serialize_value(value: object) -> bytes:
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()


class Extractor:
    """Maps images to rows: the backbone's blocks, if there is one, and then the descriptors'.

    Args:
        specs: Each is a descriptor's name, or a mapping with `name`, the descriptor's options and a `weight` for each
            of its blocks. A list of weights leaves the choice to cross-validation.
        states: The descriptors' weights, from a saved file.
        backbone: The network that gets adapters.
        cache: Stores the features of images that will be read again. It is not saved.
    """

    def __init__(
        self,
        specs: Sequence[Spec] = DEFAULT_DESCRIPTORS,
        states: Sequence[dict[str, Any]] | None = None,
        backbone: Backbone | None = None,
        cache: FeatureCache | None = None,
    ) -> None:
        if not specs and backbone is None:
            raise InputError("No descriptor is given. Name at least one, such as gog.")
        self.backbone, self.cache = backbone, cache
        self._embedding_cache: FeatureCache | None = None
        self.specs: list[Any] = [validate_spec(spec) for spec in specs] if states is None else list(specs)
        self.descriptors = [
            _load_descriptor_class(spec["name"])(**_get_options(spec), **({"state": state} if state else {}))
            for spec, state in zip(self.specs, states or [{}] * len(specs), strict=True)
        ]

    @property
    def _parts(self) -> Sequence[Descriptor | Backbone]:
        return [self.backbone, *self.descriptors] if self.backbone else self.descriptors

    @property
    def blocks(self) -> list[int]:
        """The widths of the parts of a row that are normalised separately."""
        return [width for part in self._parts for width in part.blocks]

    @property
    def width(self) -> int:
        return sum(self.blocks)

    @property
    def heights(self) -> np.ndarray:
        """The (width,) relative height that each value comes from, or NaN for a global value."""
        return np.concatenate([part.heights for part in self._parts])

    @property
    def weightings(self) -> list[list[float]]:
        """Every combination of the given weights, block by block."""
        choices = [[1.0]] if self.backbone else []
        choices += [np.atleast_1d(spec["weight"]).tolist() for spec in self.specs]
        counts = [len(part.blocks) for part in self._parts]
        return [np.repeat(weights, counts).tolist() for weights in product(*choices)]

    def with_backbone(self, backbone: Backbone | None) -> Extractor:
        """Return a copy with the same descriptors and cache, and with `backbone`, which may be None."""
        other = object.__new__(Extractor)  # Building the descriptors again could take seconds.
        vars(other).update(vars(self), backbone=backbone)
        return other

    def with_embedding_cache(self, cache: FeatureCache | None) -> Extractor:
        """Return a copy that caches the backbone's features in `cache`, unless it has a cache for all features."""
        other = self.with_backbone(self.backbone)
        other._embedding_cache = cache
        return other

    def get_embedding_cache(self) -> FeatureCache | None:
        return self.cache or self._embedding_cache

    def create_baseline(self) -> Extractor:
        """Return the baseline extractor: the unadapted embedding or, with no backbone, the descriptors."""
        if self.backbone is None:
            return self
        return Extractor([], backbone=self.backbone.plain(), cache=self.get_embedding_cache())

    @property
    def device(self) -> str:
        """Where the networks run: "cpu" or "cuda:N"."""
        return max((part.device for part in self._parts), key=lambda device: device != "cpu")

    @property
    def batch_size(self) -> int:
        """The preferred number of images in one call."""
        return BATCH_SIZE if self.device == "cpu" else GPU_BATCH_SIZE

    def to_device(self, device: str) -> Extractor:
        """Return the same extractor with its networks on "auto", "cpu", "cuda" or "cuda:N"."""
        other = self.with_backbone(self.backbone and self.backbone.to_device(device))
        other.descriptors = [descriptor.to_device(device) for descriptor in self.descriptors]
        return other

    def __call__(
        self, images: Sequence[np.ndarray], areas: Sequence[float] | None = None, cameras: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (images, width) features of RGB arrays. `areas` and `cameras` are as for `Backbone`."""
        if not len(images):
            return np.empty((0, self.width), np.float32)
        parts = [self._extract_embeddings(self.backbone, images, areas, cameras)] if self.backbone else []
        if self.cache is None:
            parts += [descriptor(images) for descriptor in self.descriptors]
        else:
            parts += [
                self.cache.extract_descriptor(*pair, images)
                for pair in zip(self.descriptors, self._settings, strict=True)
            ]
        return np.hstack(parts)

    def _extract_embeddings(
        self,
        backbone: Backbone,
        images: Sequence[np.ndarray],
        areas: Sequence[float] | None,
        cameras: np.ndarray | None,
    ) -> np.ndarray:
        if (cache := self.get_embedding_cache()) is None:
            return backbone(images, areas, cameras)
        areas = areas or [count_pixels(image) for image in images]

        def compute_rows(missing: list[int]) -> np.ndarray:
            missing_images, missing_areas = [images[index] for index in missing], [areas[index] for index in missing]
            return backbone(missing_images, missing_areas, None if cameras is None else cameras[missing])

        keys = [backbone.get_cache_key(area, -1 if cameras is None else cameras[row]) for row, area in enumerate(areas)]
        return cache.get_or_compute(images, keys, sum(backbone.blocks), compute_rows)

    @cached_property
    def _settings(self) -> list[str]:
        """For each descriptor, everything but the pixels that its rows depend on."""
        settings = []
        for spec, descriptor in zip(self.specs, self.descriptors, strict=True):
            weights = hashlib.sha256(b"".join(map(_serialize_value, descriptor.state().values())))
            settings.append(json.dumps([spec["name"], _get_options(spec), weights.hexdigest()]))
        return settings

    def to_state(self) -> ExtractorState:
        """Return the state from which the extractor is rebuilt, with no download and no other file."""
        states = [descriptor.state() for descriptor in self.descriptors]
        return {"specs": self.specs, "states": states, "backbone": self.backbone.state() if self.backbone else None}

    @classmethod
    def from_state(cls, state: ExtractorState) -> Extractor:
        if not state["backbone"]:
            return cls(state["specs"], state["states"])
        from cmae_reid.backbones import Backbone

        return cls(state["specs"], state["states"], Backbone.from_state(state["backbone"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Extractor, (self.specs, [descriptor.state() for descriptor in self.descriptors], self.backbone)
