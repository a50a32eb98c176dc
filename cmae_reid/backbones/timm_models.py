"""Building timm's models without a classifier, and with no weight left at its random initial value."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import timm
import torch

from cmae_reid.backbones.network import Preprocessing


def create_timm_model(
    source: str, size: Sequence[int] | None, architecture: str | None = None, **options: Any
) -> torch.nn.Module:
    """Return `timm.create_model(source, **options)`. Raise a `ValueError` if pretrained weights are incomplete.

    Args:
        size: The input (height, width), for an architecture whose weights depend on it.
        architecture: The model's name, if `source` is a repository.
    """
    if size and getattr(timm.get_pretrained_cfg(architecture or source), "fixed_input_size", False):
        options["img_size"] = tuple(size)
    with _record_missing_keys() as missing_keys:
        module = timm.create_model(source, **options)
    if missing_keys:
        raise ValueError(f"its file lacks {len(missing_keys)} of the weights, such as {missing_keys[0]}")
    return module


@contextmanager
def _record_missing_keys() -> Iterator[list[str]]:
    """Yield the keys that loading misses. timm loads non-strictly without a classifier, and does not return them."""
    missing_keys: list[str] = []
    load_state_dict = torch.nn.Module.load_state_dict

    def load_and_record(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = load_state_dict(module, *args, **kwargs)
        classifiers = getattr(module, "pretrained_cfg", {}).get("classifier") or ()  # Built, but never run.
        classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
        for key in result.missing_keys:
            layer, _, name = key.rpartition(".")
            if layer not in classifiers and name != "num_batches_tracked":
                missing_keys.append(key)
        return result

    with patch.object(torch.nn.Module, "load_state_dict", load_and_record):
        yield missing_keys


def read_timm_preprocessing(module: Any, size: Sequence[int] | None) -> Preprocessing:
    """Return the input size, mean and deviation in the module's config. `size` overrides the first."""
    config, built_size = module.pretrained_cfg, getattr(getattr(module, "patch_embed", None), "img_size", None)
    return Preprocessing(list(size or built_size or config["input_size"][1:]), config["mean"], config["std"])
