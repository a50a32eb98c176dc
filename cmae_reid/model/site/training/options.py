"""The validation of the training options, which needs no network, the default training size and its cost."""

import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cmae_reid.data.samples import Source
from cmae_reid.errors import InputError, format_option
from cmae_reid.model.adaptation import check_trainable
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.parallel import get_cpu_count

if TYPE_CHECKING:
    from cmae_reid.backbones import Backbone

MAX_EPOCHS = 1000
MIN_TRAIN_SIDE = 16
SIZE_STEPS = 8  # The default size is a multiple of the backbone's divided by this.
MIN_SIZE_STEPS = 3
TIMED_IMAGE_COUNT = 8
TRAINING_COST = 9  # The time of a training step relative to inference, for one image of the same size.


def check_training_options(options: FitOptions, backbone: object) -> None:
    """Raise an `InputError` unless `options.epochs`, `train_size` and `seed` are valid for `backbone`.

    Args:
        backbone: Anything that `load_backbone` takes, or None. It is not loaded.
    """
    check_training_values(options)
    if options.epochs:
        check_trainable(backbone, "epochs")


def check_training_values(options: FitOptions) -> None:
    """Raise an `InputError` for an `options.epochs`, `train_size` or `seed` that is invalid for every backbone."""
    epochs, train_size = format_option("epochs"), format_option("train_size")
    if not isinstance(options.epochs, int) or not 0 <= options.epochs <= MAX_EPOCHS:
        raise InputError(f"{epochs} is {options.epochs!r}. Expected a whole number from 0 to {MAX_EPOCHS}.")
    if not isinstance(options.seed, int) or options.seed < 0:
        raise InputError(f"{format_option('seed')} is {options.seed!r}. Expected a whole number, 0 or more.")
    if options.train_size is not None:
        from cmae_reid.backbones.loading import parse_input_size  # It imports OpenVINO.

        parse_input_size(options.train_size, "train_size", MIN_TRAIN_SIDE)
        if not options.epochs:
            raise InputError(f"{train_size} has no effect without {epochs}. Give both, or neither.")


def compute_default_size(backbone_size: Sequence[int], sharp_area: float) -> list[int]:
    """Return `backbone_size`, reduced at the same aspect ratio to the smallest step that has `sharp_area` pixels."""
    steps = math.ceil(SIZE_STEPS * math.sqrt(sharp_area / math.prod(backbone_size)))
    steps = min(max(steps, MIN_SIZE_STEPS), SIZE_STEPS)
    return [length * steps // SIZE_STEPS for length in backbone_size]


def estimate_epoch_seconds(backbone: Backbone, site: Source, sharp_area: float) -> float:
    """Return the approximate duration of one epoch at the default size, from the time to embed a few images."""
    images = [site.samples[0].read()] * TIMED_IMAGE_COUNT
    backbone(images[:1])  # The first call may compile the graph.
    start_time = time.perf_counter()
    backbone(images)
    image_seconds = (time.perf_counter() - start_time) / TIMED_IMAGE_COUNT
    area_ratio = math.prod(compute_default_size(backbone.size, sharp_area)) / math.prod(backbone.size)
    return TRAINING_COST * area_ratio * image_seconds * len(site) / (get_cpu_count() if backbone.device == "cpu" else 1)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
