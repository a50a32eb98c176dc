import logging
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageOps
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge
from torch import nn

from cmae_reid import CMAE, CMAEError, Matcher, tuning
from cmae_reid.adapters import adapt, compute_embedding_error, group_by_size
from cmae_reid.backbones import Backbone
from cmae_reid.backbones.adapter_regression import fit_adapter, gather_positions, solve_ridge
from cmae_reid.backbones.insertion_points import InsertionPoint
from cmae_reid.backbones.torch_backend import TorchNetwork
from cmae_reid.data.degrade import Degradation
from cmae_reid.data.samples import Sample, Source
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.datasets.public import load_viper
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.domains import fit as domains_fit
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.stores.model_files import load_model_file, save_model_file
from cmae_reid.workflows.run import run


def create_torch_backbone(network, backbone):
    return Backbone(None, TorchNetwork(network, backbone.network.preprocessing), backbone.sets)


@pytest.mark.parametrize("seed", range(3))
def test_ridge_regression_equals_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    inputs = (rng.normal(size=(500, 12)) @ rng.normal(size=(12, 12)) + 300).astype(np.float32)
    targets = (inputs @ rng.normal(size=(12, 5)) / 100 + rng.normal(size=(500, 5))).astype(np.float32)
    weights, bias = solve_ridge(
        (inputs[position : position + 70], targets[position : position + 70]) for position in range(0, 500, 70)
    )
    penalty = tuning.ADAPTER_RIDGE * 500 * inputs.var(axis=0, dtype=float).mean()
    reference = Ridge(penalty, solver="svd").fit(inputs.astype(float), targets)
    np.testing.assert_allclose(weights, reference.coef_.T, atol=1e-4)
    np.testing.assert_allclose(inputs @ weights + bias, reference.predict(inputs.astype(float)), atol=1e-3)


def test_adapters_recover_convolution_and_row_bias():
    torch.manual_seed(0)
    point, maps = InsertionPoint("cut", [8, 32, 6], has_tokens=False), torch.randn(60, 8, 32, 6)
    with torch.no_grad():
        target = nn.Conv2d(8, 8, 3, padding=2, dilation=2)(maps) + torch.randn(8, 32, 1)
    positions = np.random.default_rng(0).integers(point.positions, size=(50, 64))
    adapter = fit_adapter(point, maps[:50].numpy(), gather_positions(point, target[:50].numpy(), positions), positions)
    assert not adapter.rectify
    np.testing.assert_allclose(adapter(maps[50:]), target[50:], atol=0.02)


def test_insertion_points_are_graph_bottlenecks(toy_network):
    assert [point.name for point in toy_network.network.insertion_points] == ["3@0", "4.relu@1", "6@0", "7.relu@1"]
    assert toy_network.graph.detect_insertion_points() == toy_network.network.insertion_points


@pytest.mark.slow
def test_adapters_reduce_error_on_unseen_small_images(toy_network, adapted_backbone, people):
    assert [set.area for set in adapted_backbone.sets] == [16 * 6, 32 * 12]
    for images in (people.small, people.tiny):
        assert compute_embedding_error(
            adapted_backbone(images), toy_network(people.sharp)
        ) < 0.5 * compute_embedding_error(toy_network(images), toy_network(people.sharp))


def test_adapters_leave_sharp_embedding_unchanged(build_network, toy_network, adapted_backbone, people, preprocess):
    np.testing.assert_array_equal(adapted_backbone(people.sharp), toy_network(people.sharp))
    with torch.no_grad():
        np.testing.assert_allclose(
            toy_network(people.mixed), build_network().eval()(preprocess(people.mixed)), atol=1e-5
        )
    sharp, small, tiny = people.areas[:3]
    assert adapted_backbone.get_cache_key(sharp) == toy_network.get_cache_key(sharp) == toy_network.get_cache_key(tiny)
    assert len({adapted_backbone.get_cache_key(area) for area in (sharp, small, tiny)}) == 3


def test_adapters_are_selected_by_given_areas(toy_network, adapted_backbone, people):
    enlarged = list(toy_network.network.preprocessing.resize_images(people.tiny))
    np.testing.assert_array_equal(adapted_backbone(enlarged, [16 * 6] * 8), adapted_backbone(people.tiny))
    np.testing.assert_array_equal(adapted_backbone(enlarged), toy_network(people.tiny))


def test_backbone_output_is_independent_of_batch_and_thread(adapted_backbone, people):
    striped = adapted_backbone.with_stripes(3)
    with ThreadPoolExecutor(4) as pool:
        isolated = np.concatenate(list(pool.map(lambda image: striped([image]), people.mixed)))
    np.testing.assert_array_equal(striped(people.mixed), isolated)
    assert isolated.shape[1] == sum(striped.blocks) == len(striped.heights) > 32
    np.testing.assert_allclose(isolated[:, :32], adapted_backbone(people.mixed), atol=1e-5)
    assert striped.plain().blocks == (32,)


def test_adapters_are_equal_in_torch_and_openvino(build_network, adapted_backbone, people, shrink):
    expected, module = adapted_backbone(people.mixed), create_torch_backbone(build_network(), adapted_backbone)
    np.testing.assert_allclose(module(people.mixed), expected, atol=1e-5)
    np.testing.assert_allclose(adapt(module, people.train, people.areas, shrink)(people.mixed), expected, atol=1e-4)


@pytest.mark.slow
def test_adapters_are_inserted_between_transformer_blocks(people, shrink):
    torch.manual_seed(0)
    network = timm.models.VisionTransformer(
        (64, 32), 8, num_classes=0, global_pool="avg", embed_dim=32, depth=2, num_heads=2
    )
    backbone = adapt(Backbone.from_module(network, (64, 32)), people.train, [16 * 6], shrink)
    assert [(adapter.point.has_tokens, adapter.rectify) for adapter in backbone.sets[0].adapters] == [(True, False)] * 3
    target = backbone(people.sharp)
    assert compute_embedding_error(backbone(people.tiny), target) < compute_embedding_error(
        backbone.plain()(people.tiny), target
    )
    np.testing.assert_allclose(create_torch_backbone(network, backbone)(people.tiny), backbone(people.tiny), atol=1e-4)


def test_adapt_preserves_training_mode(build_network, people, shrink):
    network = build_network().train()
    before = pickle.dumps({name: value.numpy() for name, value in network.state_dict().items()})
    adapt(Backbone.from_module(nn.DataParallel(network), (128, 48)), people.train[:30], [96], shrink)
    assert pickle.dumps({name: value.numpy() for name, value in network.state_dict().items()}) == before
    assert all(layer.training and not layer._forward_hooks for layer in network.modules())
    assert all(weight.requires_grad for weight in network.parameters())


def test_backbone_round_trips_through_file_and_pickle(adapted_backbone, people, tmp_path):
    save_model_file(tmp_path / "file", {"backbone": adapted_backbone.state()})
    for other in (
        Backbone.from_state(load_model_file(tmp_path / "file").parts["backbone"]),
        pickle.loads(pickle.dumps(adapted_backbone)),
    ):
        np.testing.assert_array_equal(other(people.mixed), adapted_backbone(people.mixed))
        assert other.get_cache_key(96) == adapted_backbone.get_cache_key(96)


class Spectrum(nn.Module):
    def forward(self, rows):
        return torch.fft.fft(rows).abs()


def test_backbone_falls_back_to_torch_when_export_fails(build_network, people, shrink, caplog):
    backbone = Backbone.from_module(nn.Sequential(build_network(), Spectrum()), (128, 48))
    assert "runs in torch" in caplog.text
    backbone = pickle.loads(pickle.dumps(adapt(backbone, people.train, [96], shrink)))
    target = backbone(people.sharp)
    assert compute_embedding_error(backbone(people.tiny), target) < 0.5 * compute_embedding_error(
        backbone.plain()(people.tiny), target
    )
    with pytest.raises(CMAEError, match="ProbeEncoder"):
        Backbone.from_state(backbone.state())


def test_adapt_logs_absence_of_insertion_points(people, shrink, caplog):
    flat = Backbone.from_module(nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 8, 4)), (16, 8))
    result = adapt(flat, people.train, [8], shrink)
    assert "gets no adapters" in caplog.text
    np.testing.assert_array_equal(result(people.tiny), flat(people.tiny))


def test_adapt_drops_ineffective_adapters(toy_network, people, caplog):
    caplog.set_level(logging.INFO)
    assert not adapt(toy_network, people.train, [96], lambda image, area: image).sets
    assert "dropped" in caplog.text


@pytest.mark.slow
def test_adapt_ignores_small_gallery_images(toy_network, adapted_backbone, people, shrink):
    other = adapt(toy_network, people.train + people.tiny * 8, people.areas, shrink)
    assert [item.digest for item in other.sets] == [item.digest for item in adapted_backbone.sets]


@pytest.mark.parametrize(
    ("images", "areas", "message"), [(5, [96], "there are 5"), (60, [128 * 48], "no image is much")]
)
def test_adapt_logs_reason_for_no_adapters(toy_network, people, shrink, caplog, images, areas, message):
    caplog.set_level(logging.INFO)
    assert not adapt(toy_network, people.train[:images], areas, shrink).sets
    assert message in caplog.text


def test_size_groups_cover_common_scales_and_skip_outliers():
    groups = group_by_size([8192] * 300 + [2048, 903, 512] * 100 + [1400], 8192)
    assert [np.median(group.areas) for group in groups] == [512, 903, 2048]


def test_size_groups_merge_contiguous_range_up_to_limit():
    narrow, wide = (group_by_size(np.geomspace(low, 3000, 200), 8192) for low in (1000, 400))
    assert [len(group.areas) for group in narrow] == [200]
    assert len(wide) == 2
    assert all(np.quantile(group.areas, 0.1) * tuning.MERGED_SIZE_SPREAD >= group.areas.max() for group in wide)


def test_adapt_fits_mild_downscaling_on_fewer_images(toy_network, people, shrink, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_SET_IMAGES", 16)
    monkeypatch.setattr(tuning, "SET_IMAGES_PER_AREA_RATIO", 5)
    shrunk_areas = []

    def record_and_shrink(image, area):
        shrunk_areas.append(area)
        return shrink(image, area)

    adapt(toy_network, people.train, [96, 1536], record_and_shrink)
    assert (shrunk_areas.count(96), shrunk_areas.count(1536)) == (60, 6 + 5 * 4)


def test_fit_reuses_embeddings_from_adapter_fit(toy_network, people, monkeypatch):
    def create_source(name, images):
        by_key = {f"{name}{index}": image for index, image in enumerate(images)}
        return Source([Sample(key, reader=lambda path: by_key[path.name]) for key in by_key])

    def count_and_embed(backbone, images, *arguments):
        embedded_counts.append(len(images))
        return embed(backbone, images, *arguments)

    def record_features(*arguments):
        extracted.append(extract(*arguments))
        return extracted[-1]

    embedded_counts, extracted = [], []
    embed, extract = Backbone.__call__, domains_fit.extract_training_features
    monkeypatch.setattr(Backbone, "__call__", count_and_embed)
    monkeypatch.setattr(domains_fit, "extract_training_features", record_features)
    monkeypatch.setattr("cmae_reid.backbones.openvino_backend.has_bfloat16", lambda: False)
    domains = create_source("sharp", people.train), create_source("tiny", people.tiny)
    (result,) = fit_matchers(*domains, Extractor([], backbone=toy_network), [CMAE()], FitOptions(calibrate=False))
    assert sum(embedded_counts) == len(people.tiny) + 6  # The probes, and the held-out bridge without adapters.

    extractor, training = result.matcher.extractor, extracted[0].training
    assert extractor.get_embedding_cache() is None
    bridge = list(map(result.matcher.bridge.apply_random, people.train))
    np.testing.assert_allclose(training.gallery, extractor(people.train), atol=1e-5)
    np.testing.assert_allclose(training.bridges[0], extractor(bridge), atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_size_groups_are_few_and_ordered(seed):
    rng = np.random.default_rng(seed)
    areas = np.exp(rng.normal(6.5, rng.uniform(0.01, 2), rng.integers(20, 500))).round() + 1
    classes = group_by_size(areas, 8192)
    limits = [item.limit for item in classes]
    assert 0 < len(classes) <= tuning.MAX_ADAPTER_SETS
    assert limits[-1] < 8192 / 1.5
    for item, below in zip(classes, [0, *limits], strict=False):
        assert below < item.areas.min() <= item.areas.max() <= item.limit


@pytest.mark.slow
def test_adapters_are_independent_of_test_images(toy_network_file, draw_viper, tmp_path, monkeypatch):
    def fit_after_inverting(samples):
        for sample in samples:
            ImageOps.invert(Image.open(sample.key)).save(sample.key)
        settings = f"features.backbone={toy_network_file}", "features.pixels=imagenet", "features.portable=true"
        run("viper_x8", tmp_path, tmp_path / "out", [*settings, "protocol.trials=1", "baselines=[none]"])
        return [set.digest for set in fitted.pop().sets]

    fitted = []
    monkeypatch.setattr(
        "cmae_reid.adapters.adapt",
        lambda *provided, **options: fitted.append(adapt(*provided, **options)) or fitted[-1],
    )
    draw_viper(tmp_path, 80)
    trial = load_viper(tmp_path, [8]).get_trial(0)
    first = fit_after_inverting([])
    assert fit_after_inverting([*trial.gallery, *trial.probes]) == first
    assert fit_after_inverting(trial.train_gallery[:8]) not in ([], first)


def test_adapters_release_compiled_graphs(toy_network, adapted_backbone, people):
    other = toy_network.with_adapters([replace(adapted_backbone.sets[0])])
    other(people.tiny)
    compiled = weakref.ref(other._get_compiled(other.sets[0]))
    del other
    assert compiled() is None


@pytest.mark.slow
def test_fusion_improves_on_weak_backbone_for_synthetic_people(toy_network, tmp_path):
    def draw_domain(camera, scale):
        def draw_image(path):
            return Degradation(scale).shrink(draw_pedestrian(int(path.name), camera))

        return Source([Sample(f"{camera}/{person}", str(person), reader=draw_image) for person in range(40)])

    gallery, probes = draw_domain(0, 1), draw_domain(1, 4)
    extractor = Extractor(["stripes"], backbone=toy_network)
    fitted = fit_matchers(gallery, probes, extractor, [CMAE()], FitOptions(adapt=False, calibrate=False))[0].matcher
    fitted.save(tmp_path / "model")
    matcher = Matcher.load(tmp_path / "model")
    assert len(matcher.encoders.parts) == 2

    unseen = range(100, 130)
    gallery_codes = matcher.encode_gallery([draw_pedestrian(person, 0) for person in unseen])
    images = [Degradation(4).shrink(draw_pedestrian(person, 1)) for person in unseen]
    probe_codes = matcher.encode_probe(images)
    np.testing.assert_allclose(probe_codes, fitted.encode_probe(images), atol=1e-4)

    def compute_rank1(columns):
        return np.mean(cdist(probe_codes[:, columns], gallery_codes[:, columns]).argmin(axis=1) == np.arange(30))

    backbone_columns = slice(matcher.encoders.parts[0].encoders.dim)
    assert compute_rank1(slice(None)) > max(0.5, compute_rank1(backbone_columns))
