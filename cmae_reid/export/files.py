"""Writes a matcher's graphs, and verifies that they reproduce its codes."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cmae_reid.backbones.network import get_first_line
from cmae_reid.backbones.onnx_builder import merge_onnx_graphs
from cmae_reid.backbones.openvino_backend import CORE, CompiledModel, ov
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.errors import InputError, format_option
from cmae_reid.estimator.encoders import CoupledEncoders
from cmae_reid.estimator.site_encoders import SiteEncoders
from cmae_reid.export.graph import PortableModel
from cmae_reid.model.matcher import Domain, Matcher
from cmae_reid.serialization.atomic_write import StrPath, check_output_path, stage_files

DESCRIPTION_NAME = "model.json"
DOMAINS: tuple[Domain, ...] = "probe", "gallery"
CHECKED_SIZES = ((15, 7), (43, 21), (300, 110))
TOLERANCE = 0.02  # Relative to the code's norm. Differences in pixel rounding cause far smaller errors.


def export(matcher: Matcher, folder: StrPath) -> list[Path]:
    """Write a graph for each domain, and model.json. Return their paths."""
    model = _to_portable_model(matcher)
    assert matcher.extractor
    matcher = replace(matcher, extractor=matcher.extractor.with_backbone(model.backbone.with_precision("f32")))
    directory = Path(folder)
    earlier_files = _list_earlier_export(directory)
    graph_suffixes = [".onnx"] if model.graph.weights is None else [".bin", ".xml"]
    paths = [directory / f"{domain}{suffix}" for domain in ("gallery", "probe") for suffix in graph_suffixes]
    paths.append(directory / DESCRIPTION_NAME)
    for path in paths:
        check_output_path(path, "part of an earlier export", earlier_files.__contains__)

    with stage_files(directory) as staging_directory:
        description = _describe_export(matcher)
        for domain in DOMAINS:
            path = _write_graph(model, domain, staging_directory)
            _verify_graph(matcher, domain, path)
            description[domain] = path.name
        (staging_directory / DESCRIPTION_NAME).write_text(json.dumps(description, indent=2))
    for path in earlier_files - set(paths):  # Graphs in the other format would give another model's codes.
        path.unlink(missing_ok=True)
    return paths


def _list_earlier_export(directory: Path) -> set[Path]:
    """Return the paths of the files that an earlier export wrote to `directory`, according to its model.json."""
    try:
        description = json.loads((directory / DESCRIPTION_NAME).read_bytes())
        suffix = Path(description["gallery"]).suffix if {"model_id", "compare"} <= set(description) else None
    except OSError, ValueError, TypeError, KeyError:
        return set()
    if suffix is None:
        return set()
    suffixes = [".xml", ".bin"] if suffix == ".xml" else [".onnx"]
    return {
        directory / DESCRIPTION_NAME,
        *(directory / f"{domain}{end}" for domain in ("gallery", "probe") for end in suffixes),
    }


def _to_portable_model(matcher: Matcher) -> PortableModel:
    extractor = matcher.extractor
    if extractor is None:
        raise InputError(
            f"This model was fitted on features, so it has no network. Fit with {format_option('backbone')} and "
            f"{format_option('portable')}."
        )
    if extractor.specs or not extractor.backbone or not isinstance(matcher.encoders, CoupledEncoders | SiteEncoders):
        names = ", ".join(spec["name"] for spec in extractor.specs)
        raise InputError(
            f"This model uses descriptors that no graph holds ({names}). Fit with {format_option('backbone')} and "
            f"{format_option('portable')}."
        )
    if not extractor.backbone.graph:
        raise InputError("This model's backbone could not be turned into a graph, so it cannot be exported.")
    return PortableModel(extractor.backbone, extractor.backbone.graph, matcher.bridge, matcher.encoders)


def _write_graph(model: PortableModel, domain: str, directory: Path) -> Path:
    """Write the graph of `domain` in the backbone's format: OpenVINO IR, or ONNX, which includes torch models."""
    builder, code = model.build_graph(gallery=domain == "gallery")
    if model.graph.weights is None:
        path = directory / f"{domain}.onnx"
        path.write_bytes(
            merge_onnx_graphs(builder, code, model.encoders.dim, model.graph.definition.tobytes()).SerializeToString()
        )
    else:
        path = directory / f"{domain}.xml"
        merged_graph = model.graph.merge_graphs(builder, [code])
        merged_graph.output().get_tensor().set_names({"code"})
        try:
            ov.save_model(merged_graph, path, compress_to_fp16=False)
        except RuntimeError as error:  # OpenVINO raises this for a full disk.
            raise OSError(get_first_line(error)) from None
    return path


def _verify_graph(matcher: Matcher, domain: Domain, path: Path) -> None:
    """Raise an `InputError` unless the graph at `path` reproduces the codes of synthetic images of CHECKED_SIZES."""
    images = [np.asarray(Image.fromarray(draw_pedestrian(0, 0)).resize(size[::-1])) for size in CHECKED_SIZES]
    camids, other_inputs = None, []
    if matcher.encoders.cameras:
        camids = [matcher.encoders.cameras[-1]] * len(images)
        other_inputs = [matcher.encoders.find_cameras(camids[:1])]
    expected = np.asarray(matcher.encode_batch(images, domain, camids))
    try:
        run = CompiledModel(CORE.read_model(path))
        codes = np.concatenate([run(image[None], *other_inputs)[0] for image in images])
    except RuntimeError as error:
        raise InputError(
            f"The {domain} graph does not run ({get_first_line(error)}), so nothing was written."
        ) from None
    if not np.all(np.linalg.norm(codes - expected, axis=1) <= TOLERANCE * np.linalg.norm(expected, axis=1)):
        raise InputError(f"The {domain} graph does not give this model's codes, so nothing was written.")


def _describe_export(matcher: Matcher) -> dict[str, Any]:
    cameras: dict[str, Any] = {}
    if matcher.encoders.cameras:
        cameras = {
            "camera_input": "camera: int64 of shape (1,): an index into cameras, or their number for any other camera",
            "cameras": matcher.encoders.cameras,
        }
    return cameras | {
        "model_id": matcher.encoders.model_id,
        "input": "image: RGB uint8 of shape (1, height, width, 3), at the crop's own size",
        "output": f"code: float32 of shape (1, {matcher.dim})",
        "dim": matcher.dim,
        "distance": "euclidean",
        "compare": "A probe code with gallery codes of the same model_id. Nearer is better. Do not normalise them.",
    }
