"""Coupled marginalized auto-encoders: match images across a domain gap."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from cmae_reid.errors import CMAEError

if TYPE_CHECKING:
    from cmae_reid.estimator.cmae import CMAE
    from cmae_reid.gallery.gallery import Gallery
    from cmae_reid.linking.linker import TrackLinker
    from cmae_reid.metrics import evaluate
    from cmae_reid.model.matcher import Matcher

__all__ = ["CMAE", "CMAEError", "Gallery", "Matcher", "TrackLinker", "evaluate"]

# Imported on first use: scikit-learn, numba and faiss would each slow every command down.
_HOMES = {
    "CMAE": "estimator.cmae",
    "Gallery": "gallery.gallery",
    "Matcher": "model.matcher",
    "TrackLinker": "linking.linker",
    "evaluate": "metrics",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
