import numpy as np
import pytest
from scipy.linalg import logm

from cmae_reid import CMAEError
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.features import gog
from cmae_reid.features.colour_sift import extract_colour_sift
from cmae_reid.features.extractor import Extractor
from cmae_reid.features.logm import compute_log_vectors

PEOPLE = [draw_pedestrian(person, 0) for person in range(3)]
WIDTHS = {"gog": 19_768, "stripes": 16_384, "lomo": 26_960, "elf": 2784, "gabor": 5120}


def vectorise_triangle(log):
    log = log - np.trace(log) / len(log) * np.eye(len(log))
    rows, columns = np.tril_indices(len(log))
    return log[rows, columns] * np.where(rows == columns, 1, np.sqrt(2))


@pytest.mark.parametrize("n", [2, 9, 46])
def test_matrix_logarithm_equals_scipy(n):
    rng = np.random.default_rng(n)
    axes = np.linalg.qr(rng.normal(size=(5, n, n)))[0]
    matrices = axes * 10 ** rng.uniform(-2, 2, (5, 1, n)) @ axes.transpose(0, 2, 1)
    found = compute_log_vectors(np.ascontiguousarray(matrices[:, *np.tril_indices(n)].T, np.float32), n)
    np.testing.assert_allclose(found.T, [vectorise_triangle(logm(matrix)) for matrix in matrices], atol=0.02)


def compute_reference_gog(image, planes):
    """One colour space, a patch at a time, with exact logarithms and no use of symmetry."""

    def embed_gaussian(points, weights=None):
        mean, covariance = np.average(points, 0, weights), np.cov(points.T, aweights=weights, bias=True)
        covariance += 0.001 * max(np.trace(covariance), 0.01) * np.eye(len(mean))
        values, axes = np.linalg.eigh(np.block([[covariance + np.outer(mean, mean), mean[:, None]], [mean, 1]]))
        return vectorise_triangle(axes * np.log(values) @ axes.T)

    pixels = gog.compute_pixel_features(image)[planes].astype(float)
    tops, lefts = (grid.ravel() for grid in np.meshgrid(range(0, 124, 3), [*range(1, 20, 3), *range(24, 43, 3)]))
    point = (pixels[:, y : y + 5, x : x + 5].reshape(len(planes), -1).T for y, x in zip(tops, lefts, strict=True))
    patches, weights = (
        np.array([embed_gaussian(patch) for patch in point]),
        np.exp(-0.5 * ((lefts + 2.5 - 24) / 12) ** 2),
    )
    stripes = [(top <= tops + 2) & (tops + 2 < top + 32) for top in range(0, 97, 16)]
    return np.concatenate([embed_gaussian(patches[inside], weights[inside]) for inside in stripes])


@pytest.mark.slow
def test_gog_distances_equal_reference_implementation():
    lab = [0, 1, 2, 3, 4, 8, 9, 10]
    plain = np.array(
        [
            (compute_reference_gog(image, lab) + compute_reference_gog(image[:, ::-1].copy(), lab)) / 2
            for image in PEOPLE
        ]
    )
    fast = np.split(gog.GOG()(PEOPLE), np.cumsum(gog.GOG.blocks), axis=1)[1]
    for rows in (lambda x: x, lambda x: x - np.roll(x, 1, axis=0)):
        np.testing.assert_allclose(np.linalg.norm(rows(fast), axis=1), np.linalg.norm(rows(plain), axis=1), rtol=0.01)


@pytest.mark.parametrize("name", ["gog", "stripes", "gabor"])
def test_descriptor_is_mirror_invariant(name):
    image, mirrored, other = Extractor([name])([PEOPLE[0], PEOPLE[0][:, ::-1].copy(), PEOPLE[1]])
    assert np.linalg.norm(image - mirrored) < 0.02 * np.linalg.norm(image - other)


@pytest.mark.parametrize("name", WIDTHS)
@pytest.mark.slow
def test_descriptor_is_finite_and_independent_of_batch(name):
    extractor = Extractor([name])
    flat = [np.full(shape, value, np.uint8) for shape, value in (((1, 1, 3), 0), ((700, 9, 3), 255), ((16, 6, 3), 77))]
    rows = extractor([*flat, *PEOPLE])
    assert rows.shape == (6, WIDTHS[name])
    assert np.isfinite(rows).all()
    np.testing.assert_allclose(extractor(PEOPLE[1:2])[0], rows[4], atol=1e-4)


def test_elf_counts_each_pixel_once_per_channel():
    counts = Extractor(["elf"])(PEOPLE)[0].reshape(6, 29, 16) ** 2
    np.testing.assert_allclose(counts.sum(axis=(0, 2)), 128 * 48, rtol=1e-5)
    np.testing.assert_allclose(counts[0, 0], np.histogram(PEOPLE[0][:22, :, 0], 16, (0, 256))[0], atol=1e-3)


def test_colour_sift_is_translation_equivariant():
    patches = extract_colour_sift([PEOPLE[0], np.roll(PEOPLE[0], 8, axis=0)]).astype(float)
    assert patches.shape == (2, 30, 10, 672)
    np.testing.assert_allclose((patches**2).sum(axis=-1), 12, rtol=0.01)
    np.testing.assert_allclose(patches[0, 3:20], patches[1, 5:22], atol=2e-3)


def test_extractor_combines_weights_per_block():
    extractor = Extractor([{"name": "gog", "weight": [1, 2]}, "stripes"])
    assert extractor.weightings == [[1, 1, 1, 1, 1], [2, 2, 2, 2, 1]]


@pytest.mark.parametrize(
    ("specs", "message"),
    [([], "at least one"), (["hog"], "no descriptor 'hog'"), ([{"name": "gog", "step": 2}], "step is not a known key")],
)
def test_extractor_refuses_invalid_specs(specs, message):
    with pytest.raises(CMAEError, match=message):
        Extractor(specs)


@pytest.mark.parametrize("name", ["gog", "stripes", "lomo", "elf"])
@pytest.mark.parametrize("top", [0, 48, 96])
def test_descriptor_heights_locate_values(name, top):
    extractor, image = Extractor([name]), draw_pedestrian(3, 0)
    changed = image.copy()
    changed[top : top + 32] = np.random.default_rng(0).permutation(image.reshape(-1, 3))[: 32 * 48].reshape(32, 48, 3)
    moved = np.subtract(*extractor([image, changed])) ** 2
    assert np.average(extractor.heights, weights=moved) == pytest.approx((top + 16) / 128, abs=0.125)
