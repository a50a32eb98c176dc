import tracemalloc

import numpy as np
import pytest
import torchreid
from scipy.spatial.distance import cdist

from cmae_reid.metrics import evaluate_distances
from cmae_reid_torchreid.ranking import Ranking, SplitFeatures
from cmae_reid_torchreid.reranking import Reranking

pytestmark = pytest.mark.slow


def rerank_with_torchreid(queries, gallery):
    pairs = (queries, gallery), (queries, queries), (gallery, gallery)
    return torchreid.utils.re_ranking(*(cdist(*pair, "sqeuclidean") for pair in pairs))


@pytest.mark.parametrize(("queries", "gallery"), [(1, 2), (3, 9), (40, 200)])
def test_reranking_distances_equal_torchreid(queries, gallery):
    rng = np.random.default_rng(gallery)
    rows = 100 + rng.normal(size=(20, 8))[rng.integers(20, size=queries + gallery)]
    first, second = np.split((rows + 0.5 * rng.normal(size=rows.shape)).astype(np.float32), [queries])
    found = Reranking(first, second).compute_distances(np.arange(queries))
    np.testing.assert_allclose(found, rerank_with_torchreid(first, second), atol=1e-5)


def test_reranking_scores_equal_torchreid_on_real_embeddings(cuhk03, monkeypatch):
    monkeypatch.setattr("cmae_reid_torchreid.ranking.BLOCK", 1)  # Several blocks, and the last one short.
    query, gallery = (
        SplitFeatures(rows[picked], [], cuhk03.pid[picked], cuhk03.camid[picked])
        for rows, picked in (
            (cuhk03.low_mixed, np.flatnonzero(cuhk03.camid == 1)[:400]),
            (cuhk03.high, np.flatnonzero(cuhk03.camid == 0)[50:700]),
        )
    )
    labels = query.pids, gallery.pids, query.camids, gallery.camids
    expected = evaluate_distances(rerank_with_torchreid(query.features, gallery.features), *labels)
    found = Ranking(query, gallery, rerank=True).compute_scores()
    assert found.skipped == expected.skipped > 0
    assert found.mean_ap == pytest.approx(expected.mean_ap, abs=1e-4)
    np.testing.assert_allclose(found.cmc, expected.cmc, atol=1e-6)


def test_reranking_is_finite_for_duplicates():
    assert np.isfinite(Reranking(np.ones((5, 4)), np.ones((60, 4))).compute_distances(np.arange(5))).all()


def test_reranking_memory_is_linear():
    peaks = []
    for count in (3000, 12000):
        rows = np.random.default_rng(0).normal(size=(count, 8)).astype(np.float32)
        tracemalloc.start()
        Reranking(rows[:100], rows[100:]).compute_distances(np.arange(100))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 4.5 * peaks[0]
