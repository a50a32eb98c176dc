import numpy as np
import pytest

from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.features.cache import FeatureCache
from cmae_reid.features.stripes import ColourStripes


class Counting(ColourStripes):
    described = 0

    def describe(self, image):
        self.described += 1
        return super().describe(image)


def test_cache_is_keyed_on_pixels_and_settings(tmp_path):
    descriptor, (first, second, third) = Counting(), (draw_pedestrian(person, 0) for person in range(3))
    FeatureCache(tmp_path).extract_descriptor(descriptor, "a", [first, second])
    rows = FeatureCache(tmp_path).extract_descriptor(descriptor, "a", [third, first.copy()])
    np.testing.assert_array_equal(rows, ColourStripes()([third, first]))
    assert descriptor.described == 3
    FeatureCache(tmp_path).extract_descriptor(descriptor, "b", [first])
    FeatureCache(tmp_path).extract_descriptor(descriptor, "a", [first.reshape(48, 128, 3)])
    assert descriptor.described == 5


@pytest.mark.parametrize("corrupt", [lambda data: data[:100], lambda data: bytes(len(data))], ids=["short", "zeroed"])
def test_cache_recomputes_corrupt_entry(tmp_path, corrupt):
    descriptor, images = Counting(), [draw_pedestrian(0, 0)]
    expected = FeatureCache(tmp_path).extract_descriptor(descriptor, "", images)
    (entry,) = tmp_path.rglob("*.val")
    entry.write_bytes(corrupt(entry.read_bytes()))
    np.testing.assert_array_equal(FeatureCache(tmp_path).extract_descriptor(descriptor, "", images), expected)
    assert descriptor.described == 2


def test_temporary_cache_is_private_and_emptied_on_close(tmp_path):
    cache = FeatureCache(tmp_path / "cache", is_temporary=True)
    cache.extract_descriptor(ColourStripes(), "", [draw_pedestrian(0, 0)])
    assert ((tmp_path / "cache").stat().st_mode & 0o077, len(list(tmp_path.rglob("*.val")))) == (0, 1)
    cache.close()
    assert not list(tmp_path.rglob("*.val"))


def test_cache_stays_within_size_limit(tmp_path):
    FeatureCache(tmp_path, 1 << 20).extract_descriptor(
        ColourStripes(), "", [draw_pedestrian(person, 0) for person in range(60)]
    )
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*.val")) <= 1 << 20
