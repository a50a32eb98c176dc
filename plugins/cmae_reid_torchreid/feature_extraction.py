"""Turning an engine's model into a `Backbone`, where that gives the features that the engine itself would."""

import copy
import logging
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torchreid
from PIL import Image
from torchvision import transforms

from cmae_reid.backbones.torch_backend import unwrap_module
from cmae_reid.extension import Backbone, Descriptor, Extractor, InputError, Preprocessing
from cmae_reid.features.cache import FeatureCache
from cmae_reid_torchreid.extractor import create_checkpoint
from cmae_reid_torchreid.loaders import reads_plain_files

log = logging.getLogger(__name__)


def get_stock_preprocessing(dataset: Any) -> Preprocessing | None:
    """Return the preprocessing of `dataset` if it only reads, resizes and normalises, as stock ones do, or None."""
    steps = getattr(dataset.transform, "transforms", [])
    if [type(step) for step in steps] != [transforms.Resize, transforms.ToTensor, transforms.Normalize]:
        return None
    resize, _, normalise = steps
    if not reads_plain_files(dataset) or np.size(resize.size) != 2 or resize.interpolation.value != "bilinear":
        return None
    return Preprocessing(tuple(resize.size), tuple(map(float, normalise.mean)), tuple(map(float, normalise.std)))


def _is_stock(engine: Any, method: str) -> bool:
    return getattr(getattr(engine, method), "__func__", None) is getattr(torchreid.engine.Engine, method)


class CustomFeatureModule(torch.nn.Module):
    """An engine's own `extract_features`, as a module that holds the engine's models. A copy runs on its own copies."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        held = {name: value for name, value in vars(engine).items() if isinstance(value, torch.nn.Module)}
        self.models = torch.nn.ModuleDict({name: unwrap_module(model) for name, model in held.items()})
        self.copy_engine = lambda: copy.copy(engine)  # `deepcopy` does not copy functions, so the engine is shared.

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        engine = self.copy_engine()
        vars(engine).update(self.models)
        return engine.extract_features(images)


class EngineDescriptor(Descriptor):
    """Runs the engine itself, for a test transform that no `Backbone` can reproduce. It gets no adapters."""

    def __init__(self, engine: Any, transform: Any, width: int) -> None:
        self._engine, self._transform, self.blocks = engine, transform, (width,)
        self._running = threading.Lock()

    def __call__(self, images: Sequence[np.ndarray], *_: object) -> np.ndarray:
        with self._running:
            return self._engine.extract_feature_array(
                torch.stack([self._transform(Image.fromarray(image)) for image in images])
            )


class ExtractorCache:
    """Extractors for an engine's model at one evaluation. Targets share the model's copy and its cached features."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._extractors: dict[Preprocessing, Extractor] = {}

    def get_for_target(self, query: Any, gallery: Any) -> Extractor | None:
        """Return an extractor for `query` and `gallery`, or None if only the engine can extract their features."""
        preprocessing = get_stock_preprocessing(query)
        reason = "the engine reads or transforms test images in a way of its own"
        same = preprocessing == get_stock_preprocessing(gallery)
        if preprocessing and same and _is_stock(self._engine, "parse_data_for_eval"):
            try:
                return self._get_extractor(preprocessing)
            except InputError as error:
                reason = str(error).rstrip(".")
        log.warning("The stage goes without adapters, and its saved model takes features and not images: %s.", reason)
        return None

    def _get_extractor(self, preprocessing: Preprocessing) -> Extractor:
        if preprocessing not in self._extractors:
            engine = self._engine
            module = engine.model if _is_stock(engine, "extract_features") else CustomFeatureModule(engine)
            device = f"cuda:{torch.cuda.current_device()}" if engine.use_gpu else "cpu"
            size, mean, std = preprocessing.size, preprocessing.mean, preprocessing.std
            backbone = Backbone.from_module(module, size, mean, std, device=device)
            backbone.checkpoint = create_checkpoint(module, size)
            log.info(f"Device: {backbone.device}.")
            self._extractors[preprocessing] = Extractor([], backbone=backbone, cache=FeatureCache())
        return self._extractors[preprocessing]
