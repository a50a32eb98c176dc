"""Coupled marginalized auto-encoders as a torchreid stage.

Only `import torchreid` followed by attribute access is used, which works on both packages of that name.
"""

import warnings
from typing import TYPE_CHECKING

from cmae_reid.lazy_exports import create_lazy_exports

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
__getattr__, __dir__ = create_lazy_exports(__name__, _MODULES)
