"""Coupled marginalized auto-encoders as a torchreid stage.

Only `import torchreid` followed by attribute access is used, which works on both packages of that name.
"""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Cython evaluation")  # The stage does not use torchreid's ranking.
    from cmae_reid_torchreid.checkpoints import load_weights, resume

if TYPE_CHECKING:
    from cmae_reid_torchreid.datasets import register, register_folder, register_low_resolution
    from cmae_reid_torchreid.modules import GalleryEncoder, ProbeEncoder, distance_function
    from cmae_reid_torchreid.stage import CMAEStage

__all__ = [
    "CMAEStage",
    "GalleryEncoder",
    "ProbeEncoder",
    "distance_function",
    "load_weights",
    "register",
    "register_folder",
    "register_low_resolution",
    "resume",
]

# Imported on first use: they need the estimator, and `load_backbone` needs only the checkpoint reader.
_MODULES = {
    "CMAEStage": "stage",
    "GalleryEncoder": "modules",
    "ProbeEncoder": "modules",
    "distance_function": "modules",
    "register": "datasets",
    "register_folder": "datasets",
    "register_low_resolution": "datasets",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
