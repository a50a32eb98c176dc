"""Lower precision, where the processor has it and the user's own crops show that it is safe."""

import logging
from collections.abc import Sequence

import numpy as np

from cmae_reid.arrays import l2_normalise
from cmae_reid.backbones import openvino_backend
from cmae_reid.backbones.backbone import Backbone

log = logging.getLogger(__name__)

MIN_COSINE = 0.999


def can_lower_precision(backbone: Backbone) -> bool:
    """Return whether the backbone runs as a graph, on a processor with bfloat16."""
    return backbone.network is backbone.graph and openvino_backend.has_bfloat16()


def select_precision(backbone: Backbone, images: Sequence[np.ndarray]) -> Backbone:
    """Return the backbone in bfloat16 if every block of every image's features keeps MIN_COSINE to float32's."""
    reduced, edges = backbone.with_precision("bf16"), np.cumsum(backbone.blocks)[:-1]
    block_pairs = zip(np.hsplit(backbone(images), edges), np.hsplit(reduced(images), edges), strict=True)
    cosine = np.min([np.vecdot(l2_normalise(exact), l2_normalise(rounded)) for exact, rounded in block_pairs])
    is_safe = cosine >= MIN_COSINE
    log.info(f"Precision: {'bfloat16' if is_safe else 'float32'}. The lowest cosine between the two is {cosine:.4f}.")
    return reduced if is_safe else backbone
