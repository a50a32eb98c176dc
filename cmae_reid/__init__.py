"""Coupled marginalized auto-encoders: match images across a domain gap."""

from typing import TYPE_CHECKING

from cmae_reid.errors import CMAEError, InputError
from cmae_reid.lazy_exports import create_lazy_exports

if TYPE_CHECKING:
    from cmae_reid.estimator.cmae import CMAE
    from cmae_reid.gallery.gallery import Gallery
    from cmae_reid.linking.linker import TrackLinker
    from cmae_reid.metrics import evaluate
    from cmae_reid.model.matcher import Matcher
    from cmae_reid.workflows.fit import fit
    from cmae_reid.workflows.index import index
    from cmae_reid.workflows.link import link
    from cmae_reid.workflows.online import OnlineLinker
    from cmae_reid.workflows.search import search

__all__ = [
    "CMAE",
    "CMAEError",
    "Gallery",
    "InputError",
    "Matcher",
    "OnlineLinker",
    "TrackLinker",
    "evaluate",
    "fit",
    "index",
    "link",
    "search",
]

# Imported on first use: scikit-learn, numba and faiss would each slow every command down.
_MODULES = {
    "CMAE": "estimator.cmae",
    "Gallery": "gallery.gallery",
    "Matcher": "model.matcher",
    "OnlineLinker": "workflows.online",
    "TrackLinker": "linking.linker",
    "evaluate": "metrics",
    "fit": "workflows.fit",
    "index": "workflows.index",
    "link": "workflows.link",
    "search": "workflows.search",
}
__getattr__, __dir__ = create_lazy_exports(__name__, _MODULES)
