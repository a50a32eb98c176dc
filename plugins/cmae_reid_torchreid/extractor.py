"""torchreid's models for `run` and `fit`: as the backbone, recognised from a checkpoint, or as a descriptor."""

import copy
import math
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchreid
from pydantic import NonNegativeInt, PositiveInt

from cmae_reid.backbones.architectures import PREPROCESSING_KEY
from cmae_reid.backbones.network import DEFAULT_INPUT_SIZE, get_first_line, pool_grid
from cmae_reid.backbones.torch_backend import unwrap_module
from cmae_reid.extension import InputError, Preprocessing
from cmae_reid.features.deep import DeepDescriptor
from cmae_reid_torchreid.checkpoints import (
    build_model,
    get_recorded_preprocessing,
    load_weights,
    read_checkpoint,
)

FIXED_SIZES = {"hacnn": (160, 64), "mudeep": (256, 128)}  # These architectures accept no other input size.

warnings.filterwarnings("ignore", category=UserWarning, module=r"torchreid\..*\.hacnn")  # It calls outdated torch APIs.


def _get_layer_shapes(weights: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    """Return the shapes that identify an architecture. Classifiers are omitted: they depend on the training set."""
    return {name: tuple(value.shape) for name, value in weights.items() if value.ndim and "classifier" not in name}


def _list_classifiers(weights: Mapping[str, torch.Tensor]) -> set[str]:
    return {name for name in weights if "classifier" in name and name.endswith("weight")}


def detect_architecture(weights: Mapping[str, torch.Tensor]) -> str | None:
    """Return the name of the torchreid model with exactly these layers, or None. PCBs differ only in classifiers."""
    names = vars(sys.modules[torchreid.models.build_model.__module__])["__model_factory"]
    # Building one takes up to 0.1 s, so the common ones come first.
    for name in sorted(names, key=lambda name: (not name.startswith("osnet"), not name.startswith("resnet"))):
        with torch.device("meta"):
            own = build_model(name).state_dict()
        if _get_layer_shapes(own) == _get_layer_shapes(weights) and (
            not name.startswith("pcb") or _list_classifiers(own) == _list_classifiers(weights)
        ):
            return name
    return None


class Checkpoints:
    """The checkpoint reader that `cmae_reid.backbones` loads through an entry point."""

    @staticmethod
    def read_model(path: Path) -> tuple[torch.nn.Module, Preprocessing | None, dict[str, Any]]:
        """Return the model, its preprocessing if the checkpoint records it, and the arguments for `rebuild_model`."""
        checkpoint, weights = read_checkpoint(path)
        if not (architecture := detect_architecture(weights)):
            raise InputError(
                f"The weights in {path} are not those of any torchreid model. Export the network to ONNX or, for a "
                "timm or Hugging Face model, give its name or its directory."
            )
        arrays = {name: weights[name].float().numpy() for name in _get_layer_shapes(weights)}
        model = Checkpoints.rebuild_model(architecture, arrays)
        return model, get_recorded_preprocessing(checkpoint), {"architecture": architecture, "weights": arrays}

    @staticmethod
    def get_default_size(architecture: str) -> tuple[int, int]:
        return FIXED_SIZES.get(architecture, DEFAULT_INPUT_SIZE)

    @staticmethod
    def rebuild_model(architecture: str, weights: Mapping[str, np.ndarray]) -> torch.nn.Module:
        """Return a torchreid model of `architecture` with these weights."""
        model = build_model(architecture)
        model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, strict=False)
        return model


@torch.no_grad()
def create_checkpoint(module: torch.nn.Module, size: Sequence[int]) -> Any:
    """Return the state with which a saved model runs `module` on a GPU, or None if torchreid cannot rebuild it."""
    module = unwrap_module(module)
    weights = {name: value.cpu() for name, value in module.state_dict().items()}
    if not type(module).__module__.startswith("torchreid.") or not (architecture := detect_architecture(weights)):
        return None
    arrays = {name: weights[name].float().numpy().copy() for name in _get_layer_shapes(weights)}
    images = torch.rand((1, 3, *size), generator=torch.Generator().manual_seed(0))
    with torch.random.fork_rng(devices=[]):  # Weight initialisation must not advance the training RNG.
        networks = copy.deepcopy(module).cpu(), Checkpoints.rebuild_model(architecture, arrays)
    expected, actual = (network.eval()(images) for network in networks)
    is_same = expected.shape == actual.shape and torch.allclose(expected, actual, atol=1e-4)
    return {"architecture": architecture, "weights": arrays} if is_same else None


class _WithLastMap(torch.nn.Module):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: torch.Tensor) -> list[torch.Tensor]:
        maps: list[torch.Tensor] = []
        pool = self.network.get_submodule("global_avgpool")
        with pool.register_forward_pre_hook(lambda _, inputs: maps.append(inputs[0])):
            return [self.network(batch), maps[-1]]


class TorchreidBackbone(DeepDescriptor):
    """The embedding and, with `stripes`, a second block pooled from the last feature map."""

    def __init__(
        self,
        model: str,
        checkpoint: str,
        size: tuple[PositiveInt, PositiveInt] | None = None,
        stripes: NonNegativeInt = 0,
        state: dict[str, Any] | None = None,
    ) -> None:
        network = build_model(model)
        preprocessing = None
        if not state:
            load_weights(network, checkpoint)
            preprocessing = get_recorded_preprocessing(read_checkpoint(checkpoint)[0])
        elif PREPROCESSING_KEY in state:
            state = dict(state)
            preprocessing = Preprocessing.from_state(state.pop(PREPROCESSING_KEY))
        self._recorded_preprocessing = preprocessing
        if stripes and not hasattr(network, "global_avgpool"):
            raise InputError(
                f"The torchreid model {model} has no global_avgpool to take stripes from. Set stripes to 0."
            )
        preprocessing = preprocessing or Preprocessing(Checkpoints.get_default_size(model))
        preprocessing = replace(preprocessing, size=size or preprocessing.size)
        try:
            super().__init__(_WithLastMap(network) if stripes else network, preprocessing, network, state)
        except (AssertionError, RuntimeError) as error:
            raise InputError(
                f"The torchreid model {model} fails at the size {list(preprocessing.size)}: {get_first_line(error)}"
            ) from None
        embedding, *maps = self.shapes
        self.blocks, self.stripes = (math.prod(embedding), *(shape[0] * stripes for shape in maps)), stripes

    def state(self) -> dict[str, Any]:
        recorded = self._recorded_preprocessing
        return super().state() | ({PREPROCESSING_KEY: recorded.to_state()} if recorded else {})

    def extract_features(self, pixels: np.ndarray) -> np.ndarray:
        embeddings, *maps = self.run_network(pixels)
        return np.hstack([embeddings.reshape(len(pixels), -1), *(pool_grid(map, self.stripes) for map in maps)])
