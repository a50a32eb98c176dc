import json
import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist

from cmae_reid import CMAE, Matcher
from cmae_reid.data.degrade import MLR, Degradation
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.datasets.public import load_viper
from cmae_reid.evaluation.protocol import Method
from cmae_reid.features.extractor import Extractor
from cmae_reid.workflows.evaluate import evaluate
from cmae_reid.workflows.fit import fit
from cmae_reid.workflows.run import run, run_trial


@pytest.mark.slow
def test_evaluate_after_fit_equals_run(root, tmp_path):
    for camera in ("cam_a", "cam_b"):
        (directory := tmp_path / "VIPeR" / camera).mkdir(parents=True)
        for path in sorted((root / "viper" / "VIPeR" / camera).iterdir())[:120]:
            shutil.copy(path, directory)
    trial = load_viper(tmp_path / "VIPeR", MLR).get_trial(0)
    for domain in ("train_gallery", "train_probes", "gallery", "probes"):
        for sample in getattr(trial, domain):
            (directory := tmp_path / domain / sample.pid).mkdir(parents=True)
            Image.fromarray(sample.read()).save(directory / "crop.png")
    fit(tmp_path / "train_gallery", tmp_path / "train_probes").matcher.save(tmp_path / "model")
    evaluated = evaluate(tmp_path / "model", tmp_path / "gallery", tmp_path / "probes")

    extractor = Extractor()
    in_run = run_trial({"cmae": Method(extractor, CMAE()), "none": Method(extractor, None)}, trial)
    for name, outcome in in_run.items():
        assert len(set(outcome.ranks)) > 5
        np.testing.assert_array_equal(evaluated.outcomes[name].ranks, outcome.ranks)
    whole = run("viper_mlr", tmp_path / "VIPeR", tmp_path / "out", ["protocol.trials=1", "baselines=[none]"])
    assert whole["methods"] == evaluated.results["methods"]


@pytest.mark.parametrize("by_track", [False, True])
@pytest.mark.slow
def test_evaluate_command_equals_reference_scorer(cli, image_directory, model_file, tmp_path, by_track):
    fit(image_directory / "gallery", descriptors=["elf"]).matcher.save(weak := tmp_path / "<b>weak")
    command = (
        "evaluate",
        model_file,
        weak,
        "--gallery",
        image_directory / "gallery",
        "--probes",
        image_directory / "probes",
    )
    results = json.loads(cli(*command, *["--by-track"] * by_track, "--json", "--html", tmp_path / "report.html").out)
    assert list(results["methods"]) == ["cmae", "cmae_2", "none"]

    matcher, gallery = Matcher.load(weak), sorted(image_directory.glob("gallery/*/*.png"))
    tracks = [sorted(person.iterdir()) for person in sorted(image_directory.glob("probes/*"))]
    tracks = tracks if by_track else [[path] for track in tracks for path in track]
    nearest = cdist(np.vstack([matcher.encode_track(t) for t in tracks]), matcher.encode_gallery(gallery)).argmin(
        axis=1
    )
    right = [gallery[row].parent.name == track[0].parent.name for row, track in zip(nearest, tracks, strict=True)]
    assert 0 < results["methods"]["cmae_2"]["rank1"]["mean"] == pytest.approx(100 * np.mean(right))
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;weak" in page
    assert page.count('src="data:') > 20


@pytest.mark.slow
def test_evaluate_states_expected_rate_of_image_model(tmp_path):
    """With fewer training people, the interval of the rate is too wide for it to be stated."""
    for name, people in {"train": range(110), "test": range(110, 130)}.items():
        for person, camera in product(people, range(4)):
            domain, image = ("gallery", "probes")[camera % 2], draw_pedestrian(person, camera)
            (directory := tmp_path / name / domain / f"p{person}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(Degradation(4).shrink(image) if camera % 2 else image).save(directory / f"{camera}.png")
    fit(
        tmp_path / "train/gallery",
        tmp_path / "train/probes",
        descriptors=["stripes"],
        model=CMAE(bands=1),
        out=tmp_path / "model",
    )
    evaluated = evaluate(tmp_path / "model", tmp_path / "test/gallery", tmp_path / "test/probes", false_match_rate=0.3)
    result = evaluated.open_set["cmae"]
    assert result.expected_true_match_rate == pytest.approx(result.true_match_rate, abs=0.15)


def test_evaluate_refuses_invalid_input(assert_refused, image_directory, model_file):
    domains = "--gallery", image_directory / "gallery", "--probes", image_directory / "probes"
    assert_refused("--gallery and --probes", "evaluate", model_file, *domains[:2])
    assert_refused("No person is labelled in both domains", "evaluate", model_file, *domains, "--layout", "{track}")
    assert_refused("must end in .html", "evaluate", model_file, *domains, "--html", model_file)
