"""Trained networks that turn an image into an embedding. Only those that need torch import it."""

from cmae_reid.backbones.backbone import Backbone
from cmae_reid.backbones.loading import load_backbone

__all__ = ["Backbone", "load_backbone"]
