"""The stage with adapters: what it learns from, what it saves, and the engines that it must not change."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
import torchreid
from PIL import Image
from scipy.spatial.distance import cdist
from torchvision import transforms

from cmae_reid import CMAE, CMAEError, Gallery, Matcher, evaluate
from cmae_reid.data.degrade import Degradation
from cmae_reid.data.images import read_image
from cmae_reid.data.samples import Sample
from cmae_reid_torchreid import CMAEStage, GalleryEncoder, ProbeEncoder, distance_function, register_low_resolution
from cmae_reid_torchreid.loaders import get_original_path
from cmae_reid_torchreid.training_samples import estimate_query_enlargement

pytestmark = pytest.mark.slow


def run_stage(stock, directory, **settings):
    """The scores and the saved matcher of the engine's one target."""
    ((name, scores),) = CMAEStage(**settings).attach(stock).run(str(directory), test_only=True).items()
    return scores, Matcher.load(directory / name / "model.cmae")


def transform_images(rows, directory, change):
    directory.mkdir(exist_ok=True)
    for path, *_ in rows:
        Image.fromarray(change(read_image(Path(path)))).save(directory / Path(path).name)
    return [(str(directory / Path(path).name), *labels) for path, *labels in rows]


def test_stage_saves_matcher_with_reported_ranks(small_engine, feature_dataset, cli, tmp_path):
    queries = transform_images(feature_dataset(range(16, 30), [1]), tmp_path / "small", Degradation(4).shrink)
    gallery = feature_dataset(range(16, 30), [0])
    stock = small_engine(query=queries, gallery=gallery)
    weights = copy.deepcopy(stock.model.state_dict())
    scores, matcher = run_stage(stock, tmp_path)
    assert all(torch.equal(value, weights[name]) for name, value in stock.model.state_dict().items())
    assert matcher.extractor.backbone.sets  # Small queries need no scale.
    codes = matcher.encode_probe([row[0] for row in queries]), matcher.encode_gallery([row[0] for row in gallery])
    repeated = evaluate(*codes, [row[1] for row in queries], [row[1] for row in gallery])
    np.testing.assert_array_equal(repeated.ranks, scores["cmae"].ranks)
    (model,) = tmp_path.glob("own*/model.cmae")
    assert cli("index", model, tmp_path / "small", "--out", tmp_path / "entries").status == 0
    assert len(Gallery.load(tmp_path / "entries")) == len(queries)


def test_stage_adapters_and_gallery_codes_are_independent_of_queries(small_engine, feature_dataset, tmp_path):
    gallery, found = feature_dataset(range(16, 30), [0]), []
    for people, scale in ((range(16, 23), 2), (range(23, 30), 8)):
        queries = transform_images(feature_dataset(people, [1]), tmp_path / f"x{scale}", Degradation(scale).shrink)
        _, matcher = run_stage(small_engine(query=queries, gallery=gallery), tmp_path)
        digests = [adapters.digest for adapters in matcher.extractor.backbone.sets]
        found.append((digests, matcher.encode_gallery([row[0] for row in gallery])))
    assert found[0][0] == found[1][0] != []
    np.testing.assert_array_equal(found[0][1], found[1][1])
    _, for_sharp_queries = run_stage(small_engine(query=feature_dataset(range(16, 30), [1]), gallery=gallery), tmp_path)
    np.testing.assert_array_equal(for_sharp_queries.encode_gallery([row[0] for row in gallery]), found[0][1])


def test_stage_bridge_scales_are_independent_of_queries(small_engine, feature_dataset, tmp_path, monkeypatch):
    """Both once drew from one seed, which gave each gallery row the scale of its true match."""
    queries, gallery = (feature_dataset(range(4, 30), [camera]) for camera in (1, 0))
    base = small_engine(feature_dataset(range(4)), queries, gallery)
    name = register_low_resolution(base.datamanager.sources[0])
    data = torchreid.data.ImageDataManager(".", name, height=64, width=32, workers=0)
    used, shrink = {}, Degradation.shrink
    monkeypatch.setattr(
        Degradation, "shrink", lambda mode, image: shrink(used.setdefault(image.tobytes(), mode), image)
    )
    run_stage(torchreid.engine.ImageSoftmaxEngine(data, base.model, None), tmp_path)
    scale_of = {
        get_original_path(path): round(64 / len(read_image(Path(path))))
        for path, *_ in data.test_dataset[name]["query"]
    }
    pairs = {
        (scale_of[query[0]], used[read_image(Path(entry[0])).tobytes()].scale)
        for query, entry in zip(queries, gallery, strict=True)
    }
    assert pairs == {(2, 3), (3, 3), (4, 3)}


def test_stage_uses_small_training_images_as_probes(small_engine, feature_dataset, tmp_path):
    far = transform_images(feature_dataset(range(30), [1]), tmp_path / "far", Degradation(4).shrink)
    train = feature_dataset(range(16), [0]) + far[:32]
    all_people = feature_dataset(range(16, 30), [0]) + far[32:]
    _, matcher = run_stage(small_engine(train, all_people, all_people), tmp_path)
    assert set(matcher.bridge.areas) == {16 * 8}


def test_raw_features_require_model_without_adapters(small_engine, tmp_path):
    stock, features = small_engine(), torch.rand(5, 64)
    _, matcher = run_stage(stock, tmp_path, scale=8)
    (path,) = tmp_path.glob("own*/model.cmae")
    assert matcher.has_adapters
    for model in (matcher, CMAE.load(path)):
        for call in (model.encode_probe, model.encode_gallery, lambda _, model=model: distance_function(model)):
            with pytest.raises(CMAEError, match=r"cmae\.adapters False"):
                call(features)

    _, matcher = run_stage(stock, tmp_path, scale=8, adapters=False)
    model = CMAE.load(path)
    expected = cdist(model.encode_probe(features), model.encode_gallery(features), "sqeuclidean")
    for item in (matcher, model):
        np.testing.assert_allclose(distance_function(item)(features, features), expected, atol=1e-4)
    with pytest.raises(CMAEError, match="would lose its extractor"):
        model.save(path)


@pytest.mark.parametrize("scale", [2, 4, 8])
def test_stage_detects_enlarged_queries(root, tmp_path, scale):
    sharp = [Sample(str(path)) for path in sorted(root.glob("viper/VIPeR/cam_a/*"))[:40]]
    queries = [(str(path),) for path in sorted(root.glob("viper/VIPeR/cam_b/*"))[-40:]]

    def enlarge_images(image):
        small = Image.fromarray(Degradation(scale).shrink(image))
        return np.asarray(small.resize((48, 128), Image.Resampling.BILINEAR))

    assert estimate_query_enlargement(queries, sharp, scale) == 1
    assert (
        estimate_query_enlargement(
            transform_images(queries, tmp_path / "small", Degradation(scale).shrink), sharp, scale
        )
        == 1
    )
    for change in (enlarge_images, Degradation(scale)):
        assert (
            estimate_query_enlargement(transform_images(queries, tmp_path / "large", change), sharp, scale) == scale**2
        )


class Rooted(torchreid.engine.ImageSoftmaxEngine):
    def extract_features(self, images):
        return self.model(images).sqrt()[:, :40]


class Mirrored(torchreid.engine.ImageSoftmaxEngine):
    def extract_features(self, images):
        return self.model(images) + self.model(images.flip(2))


class Dimmed(torchreid.engine.ImageSoftmaxEngine):
    def parse_data_for_eval(self, data):
        return data["img"].clamp(max=0), data["pid"], data["camid"]


def darken_queries(self, index):
    item = torchreid.data.ImageDataset.__getitem__(self, index)
    return item | {"img": item["img"] - float(self.mode == "query")}


@pytest.mark.parametrize(
    ("changes", "whole"),
    [
        ({}, True),
        ({"kind": Rooted}, True),
        ({"kind": Mirrored}, True),
        ({"kind": Dimmed}, False),
        ({"__getitem__": darken_queries}, False),
        ({"step": transforms.CenterCrop((40, 20))}, False),
    ],
)
def test_stage_respects_engine_overrides(small_engine, tmp_path, changes, whole):
    stock = small_engine(**{name: value for name, value in changes.items() if name != "step"})
    if "step" in changes:
        stock.datamanager.transform_te.transforms.insert(1, changes["step"])
    scores, matcher = run_stage(stock, tmp_path, scale=2)
    ((name, loaders),) = stock.test_loader.items()
    expected = stock._evaluate(name, *loaders.values())
    assert (scores["none"].cmc[0], scores["none"].mean_ap) == pytest.approx(expected, abs=1e-4)
    assert (matcher.extractor is not None) == whole
    assert scores["cmae"].mean_ap > 0.8 * scores["none"].mean_ap


def test_torch_modules_equal_saved_matcher(small_engine, feature_dataset, tmp_path):
    queries = transform_images(feature_dataset(range(16, 30), [1]), tmp_path / "small", Degradation(4).shrink)
    stock = small_engine(query=queries)
    _, matcher = run_stage(stock, tmp_path, scale=4, blend=0)
    assert matcher.extractor.backbone.sets
    model = CMAE.load(next(tmp_path.glob("own*/model.cmae")))
    (loaders,) = stock.test_loader.values()
    domains = ("query", ProbeEncoder, matcher.encode_probe), ("gallery", GalleryEncoder, matcher.encode_gallery)
    for domain, module, encode in domains:
        batch = next(iter(loaders[domain]))
        with torch.no_grad():
            np.testing.assert_allclose(module(stock.model, model)(batch["img"]), encode(batch["impath"]), atol=1e-3)
