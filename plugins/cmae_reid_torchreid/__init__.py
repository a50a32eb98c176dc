"""Coupled marginalized auto-encoders as a torchreid stage.

Only `import torchreid` followed by attribute access is used, which works on both packages of that name.
"""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Cython evaluation")  # The stage does not use torchreid's ranking.
    from cmae_reid_torchreid.checkpoints import load_weights, resume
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
