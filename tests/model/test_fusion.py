import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import iqr

from cmae_reid import CMAE, Matcher
from cmae_reid.backbones import load_backbone
from cmae_reid.data.samples import Source
from cmae_reid.datasets.public import load_caviar, load_viper
from cmae_reid.datasets.trials import Trial
from cmae_reid.evaluation.baselines import create_baseline
from cmae_reid.evaluation.protocol import CodeComparison, encode_test_set, score_trial
from cmae_reid.features.cache import FeatureCache
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def extractor(shared):
    backbone = load_backbone(shared / "models" / "person-reidentification-retail-0277.xml")
    return Extractor(["stripes"], backbone=backbone, cache=FeatureCache())


def fit_trial(extractor, trial, model, calibrate=False):
    return fit_matchers(
        Source(trial.train_gallery),
        Source(trial.train_probes),
        extractor,
        [model],
        FitOptions(adapt=False, calibrate=calibrate),
    )[0]


@pytest.mark.parametrize(("labels", "gain"), [("none", 4), ("tracks", 7), ("all", 7)])
def test_fusion_keeps_backbone_accuracy_on_real_far_camera(extractor, root, caplog, labels, gain):
    caplog.set_level("INFO", "cmae_reid")
    trial = load_caviar(root).get_trial(0).mask_labels(labels)
    matcher = fit_trial(extractor, trial, CMAE()).matcher
    codes = encode_test_set({"fused": matcher, "none": matcher.plain()}, Source(trial.gallery), Source(trial.probes))
    split = matcher.encoders.parts[0].encoders.dim
    codes["backbone"] = CodeComparison(codes["fused"].probes[:, :split], codes["fused"].gallery[:, :split])
    rank1 = {name: score_trial(item, trial).metrics["rank1"] for name, item in codes.items()}
    assert rank1["fused"] > max(rank1["none"] + gain, rank1["backbone"] - 0.5)
    assert ("Pseudo-labels" in caplog.text) == (labels != "all")


def test_fusion_weight_generalises_to_unseen_people(extractor, root):
    trial = load_viper(root, [4]).get_trial(0)
    trial = Trial(*(domain[:60] for domain in (trial.train_gallery, trial.train_probes, trial.gallery, trial.probes)))
    matcher = fit_trial(extractor, trial, CMAE()).matcher
    probes, gallery = matcher.encode_probe(trial.probes), matcher.encode_gallery(trial.gallery)
    split = matcher.encoders.parts[0].encoders.dim
    backbone, descriptors = (
        iqr(cdist(probes[:, part], gallery[:, part], "sqeuclidean"), axis=1).mean()
        for part in (slice(split), slice(split, None))
    )
    assert descriptors / backbone == pytest.approx(matcher.record["used"]["descriptor_weight"], rel=0.2)


def test_fusion_sums_distances_and_round_trips(extractor, root, tmp_path):
    trial = load_caviar(root).get_trial(0)
    result = fit_trial(extractor, trial, CMAE(), calibrate=True)
    assert result.estimate.methods["cmae"]["map"] > result.estimate.methods["none"]["map"]
    result.matcher.save(tmp_path / "model")
    loaded, probes = Matcher.load(tmp_path / "model"), trial.probes[::25]
    np.testing.assert_allclose(loaded.encode_probe(probes), result.matcher.encode_probe(probes), atol=1e-5)
    assert (loaded.dim, loaded.encoders.model_id) == (result.matcher.dim, result.matcher.encoders.model_id)
    assert loaded.true_matches
    for matches, expected_matches in zip(loaded.true_matches, result.matcher.true_matches, strict=True):
        np.testing.assert_array_equal(matches.distances, expected_matches.distances)

    rows, expected = extractor([sample.read() for sample in probes]), 0
    for part in loaded.encoders.parts:
        own = (
            part.encoders.encode_probe(rows[:, part.columns]),
            part.encoders.encode_gallery(rows[:, part.columns]),
        )
        expected += part.weight * cdist(*own, "sqeuclidean")
    model = CMAE.load(tmp_path / "model")
    np.testing.assert_allclose(
        cdist(model.encode_probe(rows), model.encode_gallery(rows), "sqeuclidean"), expected, rtol=1e-4
    )


def test_fusion_applies_to_baselines(extractor, root):
    matcher = fit_trial(extractor, load_caviar(root).get_trial(0), create_baseline("xqda", CMAE(dim=20))).matcher
    assert [part.encoders.dim for part in matcher.encoders.parts] == [10, 10]


def test_estimate_reflects_short_code(extractor, root):
    short = fit_trial(extractor, load_caviar(root).get_trial(0), CMAE(dim=40), calibrate=True)
    assert short.matcher.dim == 40
    assert short.estimate.methods["cmae"]["map"] < short.estimate.methods["none"]["map"]
