"""A benchmark of synthetic people, which needs no download."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from cmae_reid.data.samples import Sample
from cmae_reid.data.synthetic import draw_track_crop
from cmae_reid.datasets.trials import Benchmark, create_cross_resolution_benchmark

CREDIT = "These people are synthetic: the program drew them. The figures say nothing about real images."
PEOPLE, TRACK_CROPS = 100, 3


def _draw_sample(seed: int, name: Path) -> np.ndarray:
    camera, person, step = map(int, name.parts)
    return draw_track_crop(person, camera, step, seed)


def load_synthetic(scales: Sequence[float], seed: int = 0) -> Benchmark:
    """Create a benchmark with two tracks per person: on the near camera, and on the far one, downscaled by `scales`."""
    domains, reader = [], partial(_draw_sample, seed)
    for camera, camid in enumerate(("near", "far")):
        crops = product(range(PEOPLE), range(TRACK_CROPS))
        domains.append(
            [
                Sample(f"{camera}/{person_id}/{step}", f"{person_id:04}", camid, reader=reader)
                for person_id, step in crops
            ]
        )
    near, far = domains
    return create_cross_resolution_benchmark("Synthetic people", CREDIT, near, far, scales, seed)
