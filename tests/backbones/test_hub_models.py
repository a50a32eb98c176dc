"""timm and Hugging Face backbones, against those libraries' own embeddings. Devices, precision and refinement."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from cmae_reid import CMAEError
from cmae_reid.adapters import compute_embedding_error
from cmae_reid.arrays import l2_normalise
from cmae_reid.backbones import Backbone, load_backbone, openvino_backend
from cmae_reid.backbones.precision import select_precision
from cmae_reid.refinement import refine_adapters
from cmae_reid.workflows.fit import fit
from cmae_reid_torchreid.checkpoints import read_checkpoint

pytestmark = pytest.mark.slow


def assert_same_directions(actual, expected):
    assert np.vecdot(l2_normalise(actual), l2_normalise(np.asarray(expected))).min() > 0.999


def resize_images(images, side=224):
    """The libraries crop the centre of a photo, which would cut a person's head and feet off."""
    return [Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR) for image in images]


@pytest.mark.network
@pytest.mark.parametrize("source", ["timm:resnet18.a1_in1k", "hf://timm/resnet18.a1_in1k/model.safetensors"])
@torch.no_grad()
def test_timm_backbone_equals_timm(source, people):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0})
    expected = model(torch.stack(list(map(transform, resize_images(people.sharp[:2])))))
    backbone = load_backbone(source)
    assert_same_directions(backbone(people.sharp[:2]), expected)
    rebuilt = Backbone(None, Backbone.from_state(backbone.state()).get_torch_network())
    assert_same_directions(rebuilt(people.sharp[:2]), expected)


@pytest.mark.network
@torch.no_grad()
def test_hugging_face_backbone_equals_transformers(people):
    from transformers import AutoImageProcessor, AutoModel

    model, processor = (kind.from_pretrained("facebook/dinov2-small") for kind in (AutoModel, AutoImageProcessor))
    expected = model(**processor(resize_images(people.sharp[:2]), do_resize=False, return_tensors="pt")).pooler_output
    named = load_backbone("hf://facebook/dinov2-small")
    assert named.graph and len(named.insertion_points) > 10
    rebuilt = Backbone(None, Backbone.from_state(named.state()).get_torch_network())
    for backbone in (named, rebuilt, load_backbone(model)):
        assert_same_directions(backbone(people.sharp[:2]), expected)


def test_safetensors_checkpoint_equals_torchreid(osnet, stock_osnet_extractor, people, tmp_path):
    save_file(read_checkpoint(osnet)[1], path := tmp_path / "osnet.safetensors")
    assert_same_directions(load_backbone(path)(people.sharp[:2]), stock_osnet_extractor(people.sharp[:2]))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(CMAEError, match="not a complete safetensors file"):
        load_backbone(path)


def test_fit_takes_module_or_backbone(build_network, toy_network, image_directory):
    domains = image_directory / "gallery", image_directory / "probes"
    from_module = fit(*domains, backbone=build_network(), input_size="128x48", portable=True).matcher
    from_backbone = fit(*domains, backbone=toy_network, portable=True).matcher
    assert from_module.encoders.model_id == from_backbone.encoders.model_id


@pytest.mark.parametrize(("device", "message"), [("gpu", "Expected auto, cpu"), ("cuda:99", "CUDA device(s)")])
def test_commands_refuse_missing_device(assert_refused, model_file, image_directory, tmp_path, device, message):
    options = "--out", tmp_path / "output", "--device", device
    assert_refused(message, "index", model_file, image_directory / "gallery", *options)
    assert_refused(message, "fit", "--gallery", image_directory / "gallery", *options)


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a GPU")
def test_gpu_gives_cpu_features(adapted_backbone, people):
    on_cpu, on_gpu = (adapted_backbone.with_stripes(4).to_device(device) for device in ("cpu", "cuda"))
    assert_same_directions(on_gpu(people.mixed), on_cpu(people.mixed))


@pytest.mark.parametrize(("error", "expected"), [(0.001, "bf16"), (0.3, "f32"), (np.nan, "f32")])
def test_lower_precision_is_recorded_only_if_safe(toy_network, people, monkeypatch, error, expected):
    """Few processors have bfloat16, so its rounding is simulated."""

    class RoundingModel(openvino_backend.CompiledModel):
        def __init__(self, model, precision="f32"):
            super().__init__(model)
            self.error = error if precision == "bf16" else 0

        def __call__(self, *batches):
            (features,) = super().__call__(*batches)
            return [features * (1 + self.error * np.random.default_rng(0).normal(size=features.shape))]

    monkeypatch.setattr(openvino_backend, "CompiledModel", RoundingModel)
    selected = select_precision(Backbone(toy_network.graph), people.sharp)
    assert Backbone.from_state(selected.state()).precision == expected


def test_refinement_reduces_error_and_leaves_sharp_images_unchanged(adapted_backbone, people, shrink):
    """On a random network the closed form leaves nothing to gain, so the steps start from the identity."""
    identities = [adapter.create_identity() for adapter in adapted_backbone.sets[0].adapters]
    initial = adapted_backbone.with_adapters([replace(adapted_backbone.sets[0], adapters=identities)])
    refined, sharp = refine_adapters(initial, people.train, shrink, 30), initial(people.sharp)
    assert compute_embedding_error(refined(people.tiny), sharp) < compute_embedding_error(initial(people.tiny), sharp)
    np.testing.assert_array_equal(refined(people.sharp), sharp)


def test_refinement_is_discarded_unless_held_out_images_gain(adapted_backbone, people, shrink, monkeypatch):
    monkeypatch.setattr("cmae_reid.tuning.REFINEMENT_RATE", 5.0)
    assert refine_adapters(adapted_backbone, people.train, shrink, 4).sets == adapted_backbone.sets


def test_refinement_refuses_graph(assert_refused, toy_network_file, image_directory, tmp_path):
    options = "--backbone", toy_network_file, "--pixels", "imagenet", "--refine-steps", 5, "--out", tmp_path / "model"
    assert_refused("that torch can run", "fit", "--gallery", image_directory / "gallery", *options)
