import numpy as np
import pytest

from cmae_reid.arrays import l2_normalise
from cmae_reid.data.samples import Sample
from cmae_reid.data.tracks import Tracks


@pytest.fixture(scope="session")
def draw_site():
    """Each person passes three cameras, about 40 s apart. Return the codes, the tracks and the true people."""

    def draw_tracks(person_count=15, noise=0.5, seed=0):
        rng, people = np.random.default_rng(seed), np.arange(person_count).repeat(3)
        cameras = np.tile(np.arange(3), person_count)
        codes = l2_normalise(rng.normal(size=(person_count, 32))[people] + noise * rng.normal(size=(len(people), 32)))
        times = 1.7e9 + rng.uniform(0, 60 * person_count, person_count)[people] + rng.normal(40 * cameras, 2)
        samples = [Sample(str(row), None, str(cameras[row]), str(row), times[row]) for row in range(len(people))]
        return codes.astype(np.float32), Tracks.from_samples(samples), people

    return draw_tracks
