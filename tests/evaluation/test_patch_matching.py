import numpy as np

from cmae_reid.evaluation.patch_matching import MAX_ROW_SHIFT, align_patches, compute_adjacency_distances


def test_adjacency_search_equals_a_plain_loop():
    rng = np.random.default_rng(0)
    probes, gallery = rng.normal(size=(3, 6, 5, 2)), rng.normal(size=(4, 6, 5, 2))
    weights, expected = np.exp(-0.5 * np.array([2, 1, 0, 1, 2]) ** 2), np.zeros((3, 4))
    for probe, entry, row, column in np.ndindex(3, 4, 6, 5):
        near = [gallery[entry, r, c] for r, c in np.ndindex(6, 5) if abs(r - row) <= MAX_ROW_SHIFT]
        expected[probe, entry] += weights[column] * min(((probes[probe, row, column] - p) ** 2).sum() for p in near)
    np.testing.assert_allclose(compute_adjacency_distances(probes, gallery), expected / (6 * weights.sum()))


def test_patch_alignment_follows_shifted_person():
    bridge = 10 * np.random.default_rng(0).normal(size=(2, 6, 5, 8))
    probe = np.roll(bridge, 2, axis=2)
    gallery_rows, bridge_rows, probe_rows = align_patches(3 * bridge[1:], bridge[1:], probe[1:])
    np.testing.assert_allclose(probe_rows, probe[1].reshape(-1, 8), atol=1e-4)
    np.testing.assert_allclose(bridge_rows, probe_rows, atol=1e-4)
    np.testing.assert_allclose(gallery_rows, 3 * probe_rows, atol=1e-4)
