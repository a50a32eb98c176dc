"""Reading the backbone that a user names."""

import hashlib
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from cmae_reid.backbones import graph_cache
from cmae_reid.backbones.architectures import (
    TIMM_PREFIX,
    has_own_config,
    load_checkpoint_reader,
    load_repository,
    load_timm_model,
    prepare_module,
)
from cmae_reid.backbones.backbone import Backbone, check_embedding
from cmae_reid.backbones.model_zoo import URL_TEMPLATE, download_model
from cmae_reid.backbones.network import DEFAULT_INPUT_SIZE, IMAGENET_MEAN, IMAGENET_STD, Preprocessing
from cmae_reid.backbones.openvino_backend import OpenVinoNetwork, read_graph
from cmae_reid.devices import resolve_device
from cmae_reid.errors import InputError, format_option
from cmae_reid.paths import HUB_PREFIX, resolve_file
from cmae_reid.serialization.schema import CheckpointState

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

type BackboneSource = str | PathLike[str] | torch.nn.Module | Backbone

OMZ = "omz-0277"
OMZ_FILE = "person-reidentification-retail-0277"
OMZ_URL = URL_TEMPLATE.format(name=OMZ_FILE)
OMZ_SHA384 = {
    ".xml": "554b403108fea776cb54c971c4c8acfaaeaae3884b5945eefbcbad8b9ed3c84f0382cb72c666c02c07129826a668d79e",
    ".bin": "0466aa71c44a14aa902a609c6500f4bc087cabbfa09c1e5bfb309f0a7e89fcdd9971e0359663e31803e3611bfa4d2353",
}
_BYTES = {"mean": [0, 0, 0], "std": [1 / 255] * 3}
PIXELS: dict[str, dict[str, Any]] = {
    "imagenet": {"mean": list(IMAGENET_MEAN), "std": list(IMAGENET_STD)},
    "half": {"mean": [0.5] * 3, "std": [0.5] * 3},
    "unit": {"mean": [0] * 3, "std": [1] * 3},
    "rgb": _BYTES,
    "bgr": _BYTES | {"bgr": True},
}
_CHOICES = (
    "imagenet (RGB, normalised as in torchreid), or rgb or bgr (values from 0 to 255), "
    "or unit (RGB from 0 to 1), or half (RGB from -1 to 1)"
)
MAX_INPUT_SIDE = 2048


def load_backbone(
    source: BackboneSource,
    pixels: str | None = None,
    stripes: int = 0,
    input_size: str | Sequence[int] | None = None,
    device: str = "auto",
) -> Backbone:
    """Return a backbone with no adapters.

    Args:
        source: "omz-0277"; "timm:NAME"; a Hugging Face repository, as "hf://OWNER/REPOSITORY[@REVISION]" or a
            directory; the path or hf:// address of a torchreid checkpoint, a safetensors file, an ONNX file or an
            OpenVINO .xml; a torch module; or a `Backbone`.
        pixels: The network's input range and channel order: "imagenet", "half", "unit", "rgb" or "bgr".
        stripes: The number of horizontal stripes of inner feature maps to append to the embedding.
        input_size: (height, width) or "HEIGHTxWIDTH", in place of the size that the network records.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """
    check_pixels(pixels)
    size = None if input_size is None else parse_input_size(input_size)
    resolve_device(device)  # Rejects an invalid name before any download.
    if isinstance(source, Backbone):
        if pixels or size:
            raise InputError("A Backbone has its own preprocessing. Omit pixels and input_size.")
        backbone = source.plain().with_stripes(source.stripes)
    elif pixels == "bgr" and not is_graph_only(source):
        raise InputError(f"A torch checkpoint or module takes RGB. {format_option('pixels')} cannot be bgr.")
    elif isinstance(source, str | PathLike):
        backbone = _load_named(os.fspath(source), pixels, size)
    elif has_own_config(source):
        backbone = _convert_module(*prepare_module(source, size), None, pixels, size)
    else:
        preprocessing = _assume_preprocessing(type(source).__name__, DEFAULT_INPUT_SIZE, pixels, size)
        backbone = _convert_module(source, preprocessing, None, pixels, size)
    return backbone.with_stripes(stripes or backbone.stripes).to_device(device)


def check_pixels(pixels: str | None) -> None:
    """Raise an `InputError` unless `pixels` is None or a key of PIXELS."""
    if pixels is not None and pixels not in PIXELS:
        raise InputError(f"{format_option('pixels')} is {pixels!r}. It must be {_CHOICES}.")


def _load_named(source: str, pixels: str | None, size: list[int] | None) -> Backbone:
    if match := re.fullmatch(rf"{TIMM_PREFIX}(?:hf[-_]hub|local-dir):(.+)", source):
        return _convert_module(*load_repository(match[1], size), pixels, size)
    if source.startswith(TIMM_PREFIX):
        return _convert_module(*load_timm_model(source.removeprefix(TIMM_PREFIX), size), pixels, size)
    location = source.removeprefix(HUB_PREFIX).rstrip("/") if source.startswith(HUB_PREFIX) else None
    # A repository's weights do not name their architecture. The config beside them does.
    location = location and location.removesuffix("/model.safetensors")
    if (location and location.count("/") == 1) or Path(source).is_dir():
        return _convert_module(*load_repository(location or source, size), pixels, size)

    path = download_model(OMZ_URL, OMZ_FILE, OMZ_SHA384) if source == OMZ else resolve_file(source, "backbone")
    if _is_graph_file(path):
        return Backbone(_load_graph(path, pixels, size))
    if path.name == "model.safetensors" and path.with_name("config.json").is_file():
        return _convert_module(*load_repository(str(path.parent), size), pixels, size)
    return _load_checkpoint(path, pixels, size)


def _load_checkpoint(path: Path, pixels: str | None, size: list[int] | None) -> Backbone:
    """Return a torchreid checkpoint as a backbone, from the graph cache if it was converted before."""
    entry_path = graph_cache.get_entry_path(path, (pixels, size))
    if conversion := graph_cache.read_entry(entry_path):
        if conversion["default_size"]:
            _assume_preprocessing(path.name, conversion["default_size"], pixels, size)
        return Backbone.from_state(conversion["backbone"])

    reader, default_size = load_checkpoint_reader(), None
    module, preprocessing, checkpoint = reader.read_model(path)
    if preprocessing is None:
        default_size = reader.get_default_size(checkpoint["architecture"])
        preprocessing = _assume_preprocessing(path.name, default_size, pixels, size)
    backbone = _convert_module(module, preprocessing, checkpoint, pixels, size)
    if backbone.graph:
        graph_cache.write_entry(entry_path, {"backbone": backbone.state(), "default_size": default_size})
    return backbone


def _is_graph_file(path: Path) -> bool:
    is_openvino_weights = path.suffix == ".bin" and path.with_suffix(".xml").exists()
    return path.suffix.lower() in (".onnx", ".xml") or is_openvino_weights


def is_graph_only(source: object) -> bool:
    """Return whether `source`, as `load_backbone` takes it, is a graph that torch cannot run. Nothing is loaded."""
    if isinstance(source, Backbone):
        return not source.is_trainable
    return isinstance(source, str | PathLike) and (source == OMZ or _is_graph_file(Path(source).expanduser()))


def parse_input_size(size: str | Sequence[int], option: str = "input_size", min_side: int = 1) -> list[int]:
    """Return (height, width), given as such or as "HEIGHTxWIDTH". An `InputError` names `option`."""
    lengths = re.split(r"\s*[xX×]\s*", size.strip()) if isinstance(size, str) else list(map(str, np.ravel(size)))
    if len(lengths) != 2 or not all(side.isdecimal() and min_side <= int(side) <= MAX_INPUT_SIDE for side in lengths):
        raise InputError(
            f"{format_option(option)} is {size!r}. Expected HEIGHTxWIDTH, each from {min_side} to {MAX_INPUT_SIDE}."
        )
    return [int(length) for length in lengths]


def _assume_preprocessing(
    name: str, default_size: Sequence[int], pixels: str | None, size: list[int] | None
) -> Preprocessing:
    """Return torchreid's defaults for a network that records none, and log what is assumed."""
    height, width = size or default_size
    if not (size and pixels):
        log.info(
            f"{name} does not record its preprocessing. Using {height} × {width} input and {pixels or 'imagenet'} "
            f"pixels; if it was trained otherwise, give {format_option('input_size')} and {format_option('pixels')}."
        )
    return Preprocessing([height, width])


def _convert_module(
    module: torch.nn.Module,
    preprocessing: Preprocessing,
    checkpoint: CheckpointState | None,
    pixels: str | None,
    size: list[int] | None,
) -> Backbone:
    """Return `module` as a backbone on the CPU. `pixels` and `size` override `preprocessing`."""
    size = size or list(preprocessing.size)
    if pixels:
        preprocessing = Preprocessing(size, **PIXELS[pixels])
    backbone = Backbone.from_module(
        module, size, preprocessing.mean, preprocessing.std, device="cpu", bgr=preprocessing.bgr
    )
    backbone.checkpoint = checkpoint
    return backbone


def _resolve_pixels(provided: str | None, known: str | None, path: Path) -> str:
    """Return the input range from `provided` or `known`. A wrong default would silently reduce accuracy."""
    if provided and known and provided != known:
        raise InputError(f"{path} takes {known} pixels, not {provided}. Leave {format_option('pixels')} out.")
    if not (pixels := provided or known):
        raise InputError(f"{path} does not say what pixels it takes. Give {format_option('pixels')}: {_CHOICES}.")
    return pixels


def _check_single_normalisation(graph: OpenVinoNetwork, pixels: str, path: Path) -> None:
    """Raise if `pixels` contradicts the normalisation that `graph` itself applies to its input."""
    gain, offset = graph.measure_input_normalisation()
    if gain < 0.1 or abs(offset / gain) > 20:
        expected = ["rgb", "bgr"]
    elif gain > 1.5 or abs(offset / gain) > 0.3:
        expected = ["unit"]
    else:
        return
    if pixels not in expected:
        raise InputError(
            f"{path} normalises its own input, as {gain:.3g} × value {offset:+.3g}, so {format_option('pixels')} "
            f"{pixels} is wrong. Give {format_option('pixels')} {' or '.join(expected)}."
        )


def _load_graph(path: Path, pixels: str | None, size: list[int] | None) -> OpenVinoNetwork:
    weights, known = None, None
    if path.suffix.lower() != ".onnx":
        weights = resolve_file(path.with_suffix(".bin"), "file of weights").read_bytes()
    try:
        if weights is None:
            files = [onnx.load(path).SerializeToString()]  # This gathers weights that are kept in other files.
        else:
            files = [(path.with_suffix(".xml") if path.suffix == ".bin" else path).read_bytes(), weights]
        definition, *rest = (np.frombuffer(file, np.uint8) for file in files)
        inputs = [input.get_partial_shape() for input in read_graph(definition, *rest).inputs]
    except Exception:  # ONNX and OpenVINO raise different exception types.
        raise InputError(
            f"{path} is not a network that OpenVINO can read, or it is incomplete. Check the file."
        ) from None
    if [hashlib.sha384(file).hexdigest() for file in files] == list(OMZ_SHA384.values()):
        known = "bgr"

    layout = _get_input_layout(inputs, path, size)
    graph = OpenVinoNetwork(definition, rest[0] if rest else None, Preprocessing(**layout))
    try:
        shapes = [list(output.get_shape()) for output in graph.model.outputs]
    except RuntimeError:
        height, width = layout["size"]
        raise InputError(
            f"{path} does not give a fixed output for one {height} × {width} image. Export it so."
        ) from None
    check_embedding(shapes, path)
    pixels = _resolve_pixels(pixels, known, path)
    _check_single_normalisation(graph, pixels, path)
    preprocessing = Preprocessing(**layout, **PIXELS[pixels])
    return replace(graph, preprocessing=preprocessing, insertion_points=graph.detect_insertion_points())


def _get_input_layout(inputs: list[Any], path: Path, requested_size: list[int] | None) -> dict[str, Any]:
    """Return the size and axis order of a graph's one input. A dynamic size defaults to DEFAULT_INPUT_SIZE."""
    lengths = [axis.get_length() if axis.is_static else None for axis in inputs[0]] if len(inputs) == 1 else []
    if len(lengths) != 4 or 3 not in (lengths[1], lengths[3]):
        description = f"an input of shape {inputs[0]}" if len(inputs) == 1 else f"{len(inputs)} inputs"
        raise InputError(f"{path} has {description}. A backbone must take only images, as (batch, 3, height, width).")
    channels_last = lengths[1] != 3
    fixed_size = lengths[1:3] if channels_last else lengths[2:]
    size = [fixed or default for fixed, default in zip(fixed_size, requested_size or DEFAULT_INPUT_SIZE, strict=True)]
    if requested_size and size != requested_size:
        raise InputError(f"{path} has the fixed input size {size[0]} × {size[1]}. Omit {format_option('input_size')}.")
    if not requested_size and None in fixed_size:
        log.info(
            f"{path.name} accepts any input size. Using {size[0]} × {size[1]}; {format_option('input_size')} changes "
            "that."
        )
    return {"size": size, "channels_last": channels_last}
