"""Networks that a library can build by name: torchreid's, timm's and Hugging Face's.

A `CheckpointState` names the library in its architecture: `timm:NAME`, `hf:CONFIG` with the config as JSON, or else a
torchreid model. The libraries are imported when they are needed, since each takes seconds.
"""

import json
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cmae_reid.backbones.network import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, get_first_line
from cmae_reid.errors import InputError
from cmae_reid.paths import HUB_PREFIX, resolve_file
from cmae_reid.serialization.schema import CheckpointState

if TYPE_CHECKING:
    import torch

TIMM_PREFIX, TRANSFORMERS_PREFIX = "timm:", "hf:"


def load_checkpoint_reader() -> Any:
    """The plugin's reader of torchreid checkpoints. Loading it imports torch and torchreid."""
    return entry_points(group="cmae_reid.checkpoints")["torchreid"].load()


def _import_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise InputError('A Hugging Face backbone needs the "hf" extra: pip install ".[hf]".') from None
    return transformers


def _create_timm_model(name: str, size: Sequence[int] | None, **options: Any) -> torch.nn.Module:
    import timm

    if size and getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = tuple(size)
    return timm.create_model(name, num_classes=0, **options)


def load_timm_model(
    name: str, size: Sequence[int] | None, weights_path: Path | None = None
) -> tuple[torch.nn.Module, Preprocessing, CheckpointState]:
    """Return a timm model without its classifier, with the weights in `weights_path` or else those on the hub."""
    overlay = {"file": str(weights_path)} if weights_path else None
    try:
        module = _create_timm_model(name, size, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:  # timm and the hub client raise many kinds.
        raise InputError(f"Cannot load the timm model {name}: {get_first_line(error)}") from None
    return module, read_module_preprocessing(module, size), _create_checkpoint(TIMM_PREFIX + name, module)


def load_repository(name: str, size: Sequence[int] | None) -> tuple[torch.nn.Module, Preprocessing, CheckpointState]:
    """Return the model in a Hugging Face repository, or in a local copy of one. None of its code is run."""
    config = _read_repository_file(name, "config.json")
    if "architecture" in config:  # timm's format.
        weights_path = _get_repository_file(name, "model.safetensors")
        module, preprocessing, checkpoint = load_timm_model(config["architecture"], size, weights_path)
        if recorded := config.get("pretrained_cfg"):
            preprocessing = Preprocessing(size or recorded["input_size"][1:], recorded["mean"], recorded["std"])
        return module, preprocessing, checkpoint
    transformers = _import_transformers()
    try:
        module = transformers.AutoModel.from_pretrained(name, dtype="float32", trust_remote_code=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot load the Hugging Face model {name}: {get_first_line(error)}") from None
    architecture = TRANSFORMERS_PREFIX + module.config.to_json_string(use_diff=False)
    return module, read_module_preprocessing(module, size), _create_checkpoint(architecture, module)


def _get_repository_file(name: str, file_name: str) -> Path:
    return resolve_file(Path(name, file_name) if Path(name).is_dir() else f"{HUB_PREFIX}{name}/{file_name}", "file")


def _read_repository_file(name: str, file_name: str) -> dict[str, Any]:
    path = _get_repository_file(name, file_name)
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object ({error}).") from None


def read_module_preprocessing(module: Any, size: Sequence[int] | None) -> Preprocessing:
    """Return the input size, mean and deviation in a timm or Hugging Face model's own config. `size` overrides it."""
    if config := getattr(module, "pretrained_cfg", None):
        built_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
        return Preprocessing(list(size or built_size or config["input_size"][1:]), config["mean"], config["std"])
    config = _read_repository_file(module.name_or_path, "preprocessor_config.json")
    lengths = (config.get("crop_size") if config.get("do_center_crop", True) else None) or config.get("size", 224)
    if isinstance(lengths, int):
        lengths = {"shortest_edge": lengths}
    recorded_size = [lengths.get(side, lengths.get("shortest_edge")) for side in ("height", "width")]
    if not config.get("do_normalize", True):
        return Preprocessing(list(size or recorded_size), [0] * 3, [1] * 3)
    mean, std = config.get("image_mean", IMAGENET_MEAN), config.get("image_std", IMAGENET_STD)
    return Preprocessing(list(size or recorded_size), mean, std)


def has_own_config(module: object) -> bool:
    """Return whether `read_module_preprocessing` can read the module."""
    return bool(getattr(module, "pretrained_cfg", None) or getattr(module, "name_or_path", None))


def _create_checkpoint(architecture: str, module: torch.nn.Module) -> CheckpointState:
    weights = {name: tensor.numpy() for name, tensor in module.state_dict().items() if tensor.is_floating_point()}
    return {"architecture": architecture, "weights": weights}


def rebuild_module(checkpoint: CheckpointState, size: Sequence[int]) -> torch.nn.Module:
    """Return the network that a saved model holds, with no download."""
    import torch

    architecture, weights = checkpoint["architecture"], checkpoint["weights"]
    if architecture.startswith(TIMM_PREFIX):
        module = _create_timm_model(architecture.removeprefix(TIMM_PREFIX), size)
    elif architecture.startswith(TRANSFORMERS_PREFIX):
        transformers, config = _import_transformers(), json.loads(architecture.removeprefix(TRANSFORMERS_PREFIX))
        module = transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(**config), trust_remote_code=False
        )
    else:
        return load_checkpoint_reader().rebuild_model(architecture, weights)
    module.load_state_dict({name: torch.tensor(array) for name, array in weights.items()}, strict=False)
    return module
