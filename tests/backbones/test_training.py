"""Training a site's backbone on its own links."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score
from torch import nn

from cmae_reid import CMAEError, Matcher, evaluate, fit, tuning
from cmae_reid.backbones import Backbone
from cmae_reid.data.feedback import Constraints
from cmae_reid.data.samples import Sample, Source
from cmae_reid.data.sources import read_site
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.data.tracks import Tracks
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.site import fit as site_fit
from cmae_reid.model.site.self_training import fit_site_encoders
from cmae_reid.model.site.training import loop
from cmae_reid.model.site.training.batches import Views
from cmae_reid.model.site.training.loss import TEMPERATURE, compute_proxy_loss
from cmae_reid.model.site.training.network import TrainableNetwork, resize_backbone
from cmae_reid.model.site.training.options import compute_default_size
from cmae_reid.model.site.training.trainer import Trainer, TrainingSite
from cmae_reid.model.site.training.validation import Comparison, HeldOutCodes, compare_models, select_held_out_tracks

pytestmark = pytest.mark.slow

SIZE = (32, 16)


def create_backbone(size=SIZE):
    torch.manual_seed(0)
    layers = []
    for inputs, outputs in ((3, 8), (8, 16)):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    module = nn.Sequential(*layers, nn.AdaptiveAvgPool2d((4, 1)), nn.Flatten(), nn.Linear(64, 32))
    return Backbone.from_module(module, size, stripes=6)


@pytest.fixture(scope="module")
def backbone():
    return create_backbone()


@pytest.fixture(scope="module")
def source(site_directory):
    return read_site(site_directory / "manifest.csv").sort_samples()


@pytest.fixture(scope="module")
def site(source):
    """The true people, of whom the first five are held out."""
    tracks = Tracks.from_samples(source.samples)
    people = np.array([int(track) % 100 for _, track in tracks.names])
    return TrainingSite(tracks, Constraints(), True, people, people < 5)


@pytest.fixture(autouse=True)
def snapshot_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CMAE_REID_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "training"


def train(backbone, source, site, **options):
    trained, path = loop.train_backbone(resize_backbone(backbone, SIZE, True), source, site, FitOptions(**options))
    path.unlink()
    return trained


def test_training_improves_embedding_of_unseen_people(backbone, source, site):
    images = [[draw_pedestrian(person, view) for person in range(100, 160)] for view in (0, 7)]
    original_digest = backbone.module.digest
    trained = train(backbone, source, site, epochs=12)
    before, after = (
        evaluate(*map(model.plain(), images), range(60), range(60)).mean_ap for model in (backbone, trained)
    )
    assert after > before + 0.15
    assert backbone.module.to_device("cpu").digest == original_digest


def test_interrupted_run_resumes_to_same_weights(backbone, source, site, monkeypatch, snapshot_directory):
    expected, run_step, steps = train(backbone, source, site, epochs=2).module.digest, Trainer.run_step, []

    def interrupt_once(trainer, step, step_count):
        steps.append(step)
        if len(steps) == 6:
            raise KeyboardInterrupt
        return run_step(trainer, step, step_count)

    monkeypatch.setattr(Trainer, "run_step", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        train(backbone, source, site, epochs=2)
    assert train(backbone, source, site, epochs=2, seed=1).module.digest != expected
    assert train(backbone, source, site, epochs=2).module.digest == expected
    assert steps == [*range(6), *range(8), *range(4, 8)]
    assert not list(snapshot_directory.iterdir())


def test_snapshot_key_depends_on_used_weights_only(backbone):
    digests = []
    for unused_value, weight_offset in ((0.0, 0), (1.0, 0), (0.0, 1)):
        resized = resize_backbone(backbone, SIZE, True)
        resized.module.module.unused = nn.Parameter(torch.tensor(unused_value))
        resized.module.module[0].weight += weight_offset
        digests.append(TrainableNetwork(resized).digest)
    assert digests[0] == digests[1] != digests[2]


def test_training_relinks_and_skips_held_out_tracks(backbone, source, site, monkeypatch):
    run_step, draw_batch, person_counts, rows = Trainer.run_step, Views.draw_batch, [], []

    def record_step(trainer, *arguments):
        person_counts.append(trainer.people.max() + 1)
        return run_step(trainer, *arguments)

    def record_batch(*arguments, **options):
        batch = draw_batch(*arguments, **options)
        rows.extend(batch[0])
        return batch

    monkeypatch.setattr(Trainer, "run_step", record_step)
    monkeypatch.setattr(Views, "draw_batch", record_batch)
    same = np.array([np.flatnonzero(site.people == person)[:2] for person in range(30)])
    train(backbone, source, replace(site, people=np.arange(90), constraints=Constraints(same)), epochs=1)
    assert person_counts[0] == 90 and person_counts[-1] <= 60
    assert not site.is_held_out[site.tracks.sample_tracks[rows]].any()


def test_training_stops_at_nan(backbone, source, site, monkeypatch):
    monkeypatch.setattr("cmae_reid.model.site.training.loss.TEMPERATURE", 0)
    with pytest.raises(CMAEError, match=r"stopped at step 1 of 4: .* NaN"):
        train(backbone, source, site, epochs=1)


def test_proxy_loss_equals_its_definition():
    views = Views(np.array([0, 0, 1, 2]), np.array([0, 1, 0, 1]), [])
    codes, proxies = nn.functional.normalize(torch.randn(8, 5, generator=torch.Generator().manual_seed(0))).split(4)
    linked_weights, single_weights = np.exp((codes @ proxies.T).numpy() / TEMPERATURE).reshape(2, 2, 4)
    expected = 0
    for weights in linked_weights:
        expected -= np.log(weights[1] / weights[1:].sum())
    for weights in single_weights:
        expected -= np.log(weights[3] / weights.sum())
    assert compute_proxy_loss(codes, torch.tensor([0, 3]), proxies, views).item() == pytest.approx(expected / 4, 1e-4)


def test_comparison_equals_scikit_learn_and_ignores_disputed_pairs():
    rng, people = np.random.default_rng(0), np.arange(40) // 4
    centres = rng.normal(size=(10, 8))[people]
    noisy, clean = (centres + deviation * rng.normal(size=centres.shape) for deviation in (1.5, 0.5))
    merged = np.maximum(people, 1)
    result = compare_models(HeldOutCodes(noisy, people), HeldOutCodes(clean, merged))
    precisions = []
    for row in range(40):
        others = (np.arange(40) != row) & ((people == people[row]) | (merged != merged[row]))
        precisions.append(average_precision_score(people[others] == people[row], noisy[others] @ noisy[row]))
    assert result.closed_form_map == pytest.approx(np.mean(precisions))
    assert result.favours_training
    assert not compare_models(HeldOutCodes(clean, people), HeldOutCodes(noisy, people)).favours_training


def test_comparison_of_few_people_needs_larger_gain():
    assert [Comparison(0.8, 0.83, 0.01, person_count).favours_training for person_count in (3, 30)] == [False, True]


def test_fit_skips_training_without_people_to_hold_out(backbone, source, caplog):
    site_fit.fit_site(Source(source.samples[:9]), Extractor([], backbone=backbone), FitOptions(adapt=False, epochs=1))
    assert "The backbone was not trained" in caplog.text


def test_held_out_tracks_are_whole_people():
    people = np.arange(3000) // 3
    is_held_out = select_held_out_tracks(people, 0)
    assert is_held_out.sum() == 240 and not set(people[is_held_out]) & set(people[~is_held_out])


@pytest.mark.parametrize(("area", "expected"), [(128 * 64, [128, 64]), (128 * 48, [128, 64]), (10**6, [256, 128])])
def test_default_size_follows_crops(area, expected):
    assert compute_default_size((256, 128), area) == expected


def test_fit_saves_trained_backbone_with_size_adapters(
    site_directory, monkeypatch, tmp_path, caplog, snapshot_directory
):
    monkeypatch.setattr(site_fit, "compare_models", lambda *_: Comparison(0.5, 0.9, 0.01, 7))
    backbone, trained_flags = create_backbone((256, 96)), []

    def record_flag(*arguments):
        trained_flags.append(arguments[-1])
        return fit_site_encoders(*arguments)

    monkeypatch.setattr(site_fit, "fit_site_encoders", record_flag)
    with caplog.at_level(logging.INFO, "cmae_reid"):
        fit(site=site_directory / "manifest.csv", backbone=backbone, epochs=1, out=tmp_path / "site.cmae")
    trained = Matcher.load(tmp_path / "site.cmae").extractor.backbone
    assert trained.size == (128, 48) and trained.sets
    assert trained_flags == [False, True]
    assert "Epoch 1 of 1" in caplog.text and not list(snapshot_directory.iterdir())


def test_flattening_spreads_site_codes_over_more_directions():
    rng, people = np.random.default_rng(0), np.arange(900) // 3
    features = rng.normal(size=(300, 32))[people] * np.geomspace(8, 1, 32) + rng.normal(size=(900, 32))
    tracks = Tracks.from_samples([Sample(str(row), None, "door", str(person)) for row, person in enumerate(people)])
    largest_shares = []
    for is_trained in (False, True):
        encoders = fit_site_encoders(features.astype(np.float32), [32], tracks, is_trained=is_trained).encoders
        variances = np.var((features - features.mean(axis=0)) @ encoders.projection, axis=0)
        largest_shares.append(variances.max() / variances.sum())
    assert largest_shares[1] < 0.8 * largest_shares[0]


def test_embedding_gets_no_weight_for_ranking_people_that_it_was_trained_on():
    rng, people, cameras = np.random.default_rng(0), np.arange(9000) // 30, np.arange(9000) // 15 % 2
    features = (rng.normal(size=(300, 32))[people] + 0.1 * rng.normal(size=(9000, 32))).astype(np.float32)
    samples = [Sample(str(row), str(people[row]), str(cameras[row]), str(people[row])) for row in range(9000)]
    fits = [fit_site_encoders(features, [32], Tracks.from_samples(samples), is_trained=flag) for flag in (False, True)]
    assert [fitted.encoders.embedding_weight for fitted in fits] == [tuning.AGREEMENT_WEIGHT, 0]


def test_fit_keeps_closed_form_if_training_is_harmful(backbone, source, monkeypatch, caplog):
    def train_badly(*_):
        module = backbone.module.to_device("cpu").module
        module[0].weight[:] = module[0].weight.mean(dim=(0, 1))
        return Backbone.from_module(module, (16, 16), stripes=6), loop.Path("no snapshot")

    monkeypatch.setattr(loop, "train_backbone", train_badly)
    extractor = Extractor([], backbone=backbone)
    closed_form, result = (site_fit.fit_site(source, extractor, FitOptions(adapt=False, epochs=n)) for n in (0, 1))
    assert result.matcher.encoders.model_id == closed_form.matcher.encoders.model_id
    assert "keeps the original backbone" in caplog.text
    assert closed_form.epoch_seconds > 0


def test_fixed_size_network_refuses_train_size(toy_network, source):
    assert resize_backbone(toy_network, SIZE, is_required=False).size == toy_network.size
    with pytest.raises(CMAEError, match="`train_size` is 32 × 16, and the backbone fails"):
        site_fit.fit_site(
            Source(source.samples), Extractor([], backbone=toy_network), FitOptions(epochs=1, train_size=SIZE)
        )


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("This one is an ONNX or OpenVINO graph", ["--backbone", "omz-0277", "--epochs", 1]),
        ("This one is an ONNX or OpenVINO graph", ["--backbone", "missing.onnx", "--refine-steps", 1]),
        ("Give --backbone", ["--epochs", 1]),
        ("--epochs is -1", ["--backbone", "missing.pth", "--epochs", -1]),
        ("--train-size is '8x8'", ["--backbone", "missing.pth", "--epochs", 1, "--train-size", "8x8"]),
        ("no effect without --epochs", ["--backbone", "missing.pth", "--train-size", "64x32"]),
    ],
)
def test_fit_refuses_options_before_reading_input(assert_refused, tmp_path, message, options):
    assert_refused(message, "fit", "--site", tmp_path / "missing", "--out", tmp_path / "site.cmae", *options)


def test_fit_refuses_single_track_before_loading_backbone(source):
    with pytest.raises(CMAEError, match="The site has 1 track"):
        fit(site={"path": [source.samples[0].key], "camid": ["door"]}, backbone="missing.pth")
