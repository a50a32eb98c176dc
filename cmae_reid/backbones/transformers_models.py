"""Building a transformers model's image encoder, with no weight left at its random initial value."""

import copy
import inspect
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from cmae_reid.backbones.network import Preprocessing

PROBE_COLOURS = (0, 0, 0), (255, 255, 255), (200, 120, 40)
DEFAULT_PROBE_SIZE = 224, 224


def load_image_encoder(name: str, revision: str | None) -> Any:
    """Return the image encoder in a repository or directory. Raise a `ValueError` if its weights are incomplete."""
    config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    has_projection = config.model_type == "clip" or "CLIPVisionModelWithProjection" in (config.architectures or ())
    image_config = getattr(config, "vision_config", config)
    if has_projection:
        image_config.projection_dim = config.projection_dim
    model_class: Any = transformers.CLIPVisionModelWithProjection if has_projection else transformers.AutoModel
    with _suppress_load_report():
        module, loading_info = model_class.from_pretrained(
            name,
            revision=revision,
            config=image_config,
            dtype="float32",
            trust_remote_code=False,
            output_loading_info=True,
        )
    if missing := _drop_optional_weights(module, loading_info["missing_keys"]):
        raise ValueError(f"its file lacks {len(missing)} of the weights, such as {missing[0]}")
    return module


def build_image_encoder(config: dict[str, Any], weight_names: Collection[str]) -> Any:
    """Return the uninitialised encoder that `load_image_encoder` gave with `config` and `weight_names`."""
    model_config: Any = transformers.AutoConfig.for_model(**config)
    if "visual_projection.weight" in weight_names:
        return transformers.CLIPVisionModelWithProjection(model_config)
    module = transformers.AutoModel.from_config(model_config, trust_remote_code=False)
    _drop_optional_weights(module, module.state_dict().keys() - set(weight_names))
    return module


def copy_image_encoder(module: Any) -> Any:
    """Return a copy of a user's module, without a pooler that `from_pretrained` had to initialise.

    Such a pooler's bias is exactly 0, which a trained one's never is.
    """
    module = copy.deepcopy(module)
    if (bias := module.state_dict().get("pooler.dense.bias")) is not None and not bias.any():
        module.pooler = None
    return module


def _drop_optional_weights(module: Any, missing_keys: Collection[str]) -> list[str]:
    """Remove an unsupplied pooler, so that the class token is the embedding. Return the keys that are still needed."""
    if any(key.startswith("pooler.") for key in missing_keys):
        module.pooler = None
    weights = module.state_dict()
    needed = (key for key in missing_keys if key in weights and weights[key].is_floating_point())
    return sorted(key for key in needed if not key.endswith("mask_token"))  # Only masked inputs use that.


@contextmanager
def _suppress_load_report() -> Iterator[None]:
    """Silence transformers' report of unused heads and missing weights, which `load_image_encoder` checks itself."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.ERROR)
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def configure_forward(module: Any, size: Sequence[int]) -> None:
    """Make the module take only images of this (height, width), with no random masking.

    It registers a hook, because a wrapper would change the layer names that saved adapters refer to.
    """
    arguments: dict[str, Any] = {}
    trained_size = _get_trained_size(module, size)
    if list(size) != trained_size and "interpolate_pos_encoding" in inspect.signature(module.forward).parameters:
        arguments["interpolate_pos_encoding"] = True
    module.register_forward_pre_hook(partial(_add_arguments, arguments), with_kwargs=True)
    if module.config.model_type == "vit_mae":
        module.config.mask_ratio = 0.0


def _get_trained_size(module: Any, default: Sequence[int]) -> list[int]:
    return np.broadcast_to(getattr(module.config, "image_size", None) or default, 2).tolist()


def _add_arguments(arguments: dict[str, Any], module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if module.config.model_type == "vit_mae":  # It sorts the patches by `noise`, which is random by default.
        image_count, _, height, width = args[0].shape
        patch_count = (height // module.config.patch_size) * (width // module.config.patch_size)
        kwargs = kwargs | {"noise": torch.arange(patch_count, device=args[0].device).float().expand(image_count, -1)}
    return args, kwargs | arguments


def measure_preprocessing(module: Any, revision: str | None, size: Sequence[int] | None) -> Preprocessing:
    """Return the size, channel order and normalisation of the module's image processor. `size` overrides the first.

    They are measured on uniform images, as each processor class has its own options and defaults.
    """
    processor = transformers.AutoImageProcessor.from_pretrained(
        module.name_or_path, revision=revision, trust_remote_code=False
    )
    probe_height, probe_width = _get_trained_size(
        module, DEFAULT_PROBE_SIZE
    )  # Kept by a processor that does not resize.
    images = [Image.new("RGB", (probe_width, probe_height), colour) for colour in PROBE_COLOURS]
    pixels = processor(images, return_tensors="pt")["pixel_values"].double().numpy()
    if pixels.ndim != 4 or pixels.shape[1] != 3:
        raise ValueError(f"its image processor gives the shape {list(pixels.shape[1:])}, not [3, height, width]")

    height, width = pixels.shape[2:]
    black, white, colour = pixels[:, :, height // 2, width // 2]
    std, input_colour = 1 / (white - black), 255 * (colour - black) / (white - black)
    is_bgr = np.allclose(input_colour[::-1], PROBE_COLOURS[-1], atol=1)
    if not (is_bgr or np.allclose(input_colour, PROBE_COLOURS[-1], atol=1)):
        raise ValueError("its image processor is not a fixed normalisation of RGB or BGR")
    mean, std = (values[::-1] if is_bgr else values for values in (-black * std, std))
    return Preprocessing(list(size or (height, width)), _round_values(mean), _round_values(std), is_bgr)


def _round_values(values: np.ndarray) -> list[float]:
    """Remove the processor's float32 rounding error."""
    return [float(f"{value:.6g}") for value in values]
