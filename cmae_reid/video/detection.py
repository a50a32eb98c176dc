"""Person detectors: an OpenVINO graph with SSD's output, or a Hugging Face model."""

import hashlib
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cmae_reid.backbones.model_zoo import URL_TEMPLATE, download_model
from cmae_reid.backbones.openvino_backend import CompiledModel, read_graph
from cmae_reid.devices import resolve_device
from cmae_reid.errors import InputError, format_option
from cmae_reid.paths import HUB_PREFIX, resolve_file
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.video.boxes import PERSON_NAMES

DEFAULT_DETECTOR = "omz-adas-0002"
OMZ_FILE = "pedestrian-detection-adas-0002"
OMZ_URL = URL_TEMPLATE.format(name=OMZ_FILE)
OMZ_SHA384 = {
    ".xml": "f5fed243fa69ae9151a632e5b495854f71863e249217a0bc5899e486017358098e7220f0540973a894476dbadf905d55",
    ".bin": "c4635a4bfc7e2d10fdb6e6e192bba63d0aba9d78360aa05539f00e07307c5fd0e5a2e0b0dbac17f8157a187816bd6742",
}
MIN_CONFIDENCE = 0.1  # The tracker uses weak detections only to continue a track.
SSD_COLUMN_COUNT = 7  # The image, the label, the confidence, and the corners as fractions.
SIZE_STEP = 16  # Input sides are multiples of it.
_LOCK = threading.Lock()
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")

type Detector = Callable[[np.ndarray], np.ndarray]
"""From (height, width, 3) RGB bytes to (people, 5): left, top, right, bottom and confidence. It is thread-safe."""


def load_detector(detector: StrPath | None, device: str = "auto") -> Detector:
    """Return "omz-adas-0002", which is the default, an OpenVINO .xml, or a Hugging Face repository or directory."""
    source = os.fspath(detector or DEFAULT_DETECTOR)
    resolve_device(device)  # Rejects an invalid name before any download.
    check_detector(source)
    if source == DEFAULT_DETECTOR:
        return _load_graph(download_model(OMZ_URL, OMZ_FILE, OMZ_SHA384))
    if source.lower().endswith(".xml"):
        return _load_graph(resolve_file(source, "detector"))
    if Path(source).is_dir():
        return _load_repository(source, None, device)
    name, _, revision = source.removeprefix(HUB_PREFIX).partition("@")
    return _load_repository(name, revision or None, device)


def check_detector(detector: StrPath) -> None:
    """Raise an `InputError` unless `detector` has a form that `load_detector` takes. Nothing is loaded."""
    source = os.fspath(detector)
    is_repository = _REPOSITORY.fullmatch(source.removeprefix(HUB_PREFIX)) and not Path(source).exists()
    if not (source == DEFAULT_DETECTOR or source.lower().endswith(".xml") or Path(source).is_dir() or is_repository):
        raise InputError(
            f"{format_option('detector')} is {source!r}. It must be {DEFAULT_DETECTOR}, an OpenVINO .xml, or a Hugging "
            "Face model, as in hf://facebook/detr-resnet-50."
        )


@dataclass(frozen=True, eq=False)
class OpenVinoDetector:
    """A graph that takes BGR values from 0 to 255 and detects only people, as the Open Model Zoo's do.

    Attributes:
        input_size: The graph's own (height, width).
        is_resizable: Whether it is known to work at other sizes.
    """

    definition: np.ndarray
    weights: np.ndarray
    input_size: tuple[int, int]
    is_resizable: bool
    _compiled_models: dict[tuple[int, int], CompiledModel] = field(default_factory=dict)

    def select_input_size(self, frame_height: int, frame_width: int) -> tuple[int, int]:
        """Return a (height, width) of the graph's area, with the geometric mean of its aspect ratio and the frame's.

        On MOT15, that finds more people than either of those ratios.
        """
        if not self.is_resizable:
            return self.input_size
        height, width = self.input_size
        factor = np.clip((frame_width / frame_height * height / width) ** 0.25, 0.5, 2)
        return SIZE_STEP * round(height / factor / SIZE_STEP), SIZE_STEP * round(width * factor / SIZE_STEP)

    def _get_compiled_model(self, size: tuple[int, int]) -> CompiledModel:
        with _LOCK:
            if size not in self._compiled_models:
                model = read_graph(self.definition, self.weights)
                model.reshape([1, 3, *size])
                self._compiled_models[size] = CompiledModel(model)
            return self._compiled_models[size]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        height, width = pixels.shape[:2]
        size = self.select_input_size(height, width)
        batch = cv2.dnn.blobFromImage(pixels, size=size[::-1], swapRB=True)
        rows = self._get_compiled_model(size)(batch)[0].reshape(-1, SSD_COLUMN_COUNT)
        is_valid = np.logical_and.accumulate(rows[:, 0] >= 0)  # The image index -1 ends the list.
        rows = rows[is_valid & (rows[:, 2] > MIN_CONFIDENCE)]
        return np.column_stack([rows[:, 3:] * [width, height, width, height], rows[:, 2]])


def _load_graph(path: Path) -> OpenVinoDetector:
    weights_path = resolve_file(path.with_suffix(".bin"), "file of weights")
    definition, weights = np.fromfile(path, np.uint8), np.fromfile(weights_path, np.uint8)
    try:
        model = read_graph(definition, weights)
        input_shape, output_shape = list(model.input().get_shape()), list(model.output().get_shape())
    except RuntimeError:
        input_shape = output_shape = []
    if len(input_shape) != 4 or input_shape[:2] != [1, 3] or output_shape[3:] != [SSD_COLUMN_COUNT]:
        raise InputError(
            f"{path} is not a detector with one input of (1, 3, height, width) and one output of (1, 1, boxes, 7)."
        )
    is_default = hashlib.sha384(definition.tobytes()).hexdigest() == OMZ_SHA384[".xml"]
    return OpenVinoDetector(definition, weights, (input_shape[2], input_shape[3]), is_resizable=is_default)


@dataclass(frozen=True, eq=False)
class TransformersDetector:
    """An object detector from transformers, of whose classes only `person_labels` are kept."""

    processor: Any
    model: Any
    person_labels: list[int]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        import torch

        with _LOCK, torch.inference_mode():  # torch uses every core for one frame.
            inputs = self.processor(images=np.ascontiguousarray(pixels), return_tensors="pt").to(self.model.device)
            outputs, sizes = self.model(**inputs), [pixels.shape[:2]]
            (found,) = self.processor.post_process_object_detection(outputs, MIN_CONFIDENCE, target_sizes=sizes)
        boxes, scores, labels = (found[key].cpu().numpy() for key in ("boxes", "scores", "labels"))
        return np.column_stack([boxes, scores])[np.isin(labels, self.person_labels)]


def _load_repository(name: str, revision: str | None, device: str) -> TransformersDetector:
    if find_spec("transformers") is None:
        raise InputError(f'The detector {name} needs transformers. Install the "hf" extra: pip install ".[hf]".')
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        processor = AutoImageProcessor.from_pretrained(name, **options)
        model = AutoModelForObjectDetection.from_pretrained(name, **options)
    except Exception as error:  # transformers lets the hub client's errors through.
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"Cannot load the detector {name}: {cause}") from None
    person_labels = [index for index, label in model.config.id2label.items() if label.lower() in PERSON_NAMES]
    if not person_labels:
        raise InputError(f"The detector {name} has no class named {', '.join(sorted(PERSON_NAMES))}.")
    return TransformersDetector(processor, model.to(resolve_device(device)), person_labels)
