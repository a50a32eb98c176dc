"""Camera adapters in each runtime, and a site model's export."""

import json
from dataclasses import replace

import numpy as np
import pytest

from cmae_reid import CMAE, CMAEError, Matcher
from cmae_reid.backbones import Backbone
from cmae_reid.backbones.openvino_backend import CORE
from cmae_reid.data.images import read_image
from cmae_reid.data.samples import Source
from cmae_reid.data.sources import read_site
from cmae_reid.data.tracks import Tracks
from cmae_reid.export import export
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.site.camera_statistics import fit_camera_adapters
from cmae_reid.model.site.fit import fit_site
from cmae_reid.workflows.link import link

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def samples(site_directory):
    return read_site(site_directory).samples


@pytest.fixture(scope="module")
def site_matcher(toy_network, site_directory, tmp_path_factory):
    link(site_directory, directory := tmp_path_factory.mktemp("links"), backbone=toy_network)
    return Matcher.load(directory / "site.cmae")


def test_camera_adapters_remove_change_of_exposure(toy_network, samples):
    bright = [sample for sample in samples if sample.camid == "door"]
    dark = [replace(sample, camid="night", reader=lambda path: read_image(path) // 2) for sample in bright]
    site = [*bright, *dark]
    adapted = fit_camera_adapters(toy_network, site, Tracks.from_samples(site), np.arange(len(site)))
    images = [[sample.read() for sample in camera] for camera in (bright, dark)]
    before, after = (
        np.linalg.norm(backbone(images[0], cameras=np.full(90, 0)) - backbone(images[1], cameras=np.full(90, 1)))
        for backbone in (toy_network, adapted)
    )
    assert after < before / 2
    np.testing.assert_allclose(adapted(images[0]), toy_network(images[0]), atol=1e-4)


def test_camera_adapters_are_omitted_for_alike_cameras(toy_network, samples):
    site = [replace(sample, camid=camid) for camid in "ab" for sample in samples if sample.camid == "door"]
    assert not fit_camera_adapters(toy_network, site, Tracks.from_samples(site), np.arange(len(site))).camera_adapters


@pytest.mark.parametrize("track_count", [1, 20])
def test_camera_of_one_person_gets_identity_adapters(toy_network, samples, track_count):
    crops = [sample for sample in samples if (sample.camid, sample.track) == (samples[0].camid, samples[0].track)]
    site = [
        *samples,
        *(replace(crop, camid="zone", track=str(track)) for track in range(track_count) for crop in crops),
    ]
    adapted = fit_camera_adapters(toy_network, site, Tracks.from_samples(site), np.arange(len(site)))
    images = [crop.read() for crop in crops]
    door, zone = (adapted(images, cameras=np.full(len(images), camera)) for camera in (0, 3))
    assert np.abs(door - toy_network(images)).max() > 1e-3
    np.testing.assert_allclose(zone, toy_network(images), atol=1e-5)


def test_refinement_is_refused_without_small_images(toy_network, samples):
    site, options = Source([sample for sample in samples if sample.camid == "door"]), FitOptions(refine_steps=5)
    extractor = Extractor([], backbone=toy_network)
    with pytest.raises(CMAEError, match=r"`refine_steps` .* 0 of 90 images"):
        fit_site(site, extractor, options)
    with pytest.raises(CMAEError, match=r"`refine_steps` .* no image is much smaller"):
        fit_matchers(site, site, extractor, [CMAE()], options)


def test_estimator_refuses_raw_features_with_only_camera_adapters(site_matcher, tmp_path):
    extractor = site_matcher.extractor.with_backbone(site_matcher.extractor.backbone.with_adapters([]))
    replace(site_matcher, extractor=extractor).save(tmp_path / "site.cmae")
    with pytest.raises(CMAEError, match="adapters"):
        CMAE.load(tmp_path / "site.cmae").encode_probe(np.ones((1, extractor.width)))


def test_torch_backend_equals_openvino_with_every_adapter(site_matcher, toy_network, samples):
    graph = site_matcher.extractor.backbone
    assert graph.sets and graph.camera_adapters and graph.stripe_points
    module = Backbone(None, toy_network.module, graph.sets, graph.stripes, camera_adapters=graph.camera_adapters)
    images = [sample.read() for sample in samples[::13]]
    cameras = np.arange(len(images)) % 4
    np.testing.assert_allclose(module(images, cameras=cameras), graph(images, cameras=cameras), atol=5e-3)


def test_exported_site_graphs_give_each_camera_its_codes(site_matcher, samples, tmp_path):
    export(site_matcher, tmp_path)
    cameras = json.loads((tmp_path / "model.json").read_text())["cameras"]
    assert cameras == ["door", "hall", "yard"]
    for domain, encode in (("probe", site_matcher.encode_probe), ("gallery", site_matcher.encode_gallery)):
        run = CORE.compile_model(tmp_path / f"{domain}.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        for index, camid in enumerate([*cameras, "roof"]):
            for image in (samples[0].read(), samples[-1].read()):
                actual = run({"image": image[None], "camera": np.array([index])})["code"]
                np.testing.assert_allclose(actual, encode(image, camid=camid), atol=0.01)
