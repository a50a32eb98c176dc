"""Tiny local timm and transformers repositories, against the libraries' own embeddings."""

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import load_file, save_file
from timm.models._hub import save_for_hf

from cmae_reid import CMAEError
from cmae_reid.backbones import Backbone, load_backbone
from cmae_reid.features.deep import TimmStages

pytestmark = pytest.mark.slow

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VISION = LAYERS | {"image_size": 32, "patch_size": 8, "initializer_range": 0.3}
SQUARE = {"height": 32, "width": 32}


def create_image(height=32, width=32):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def save_repository(directory, model, processor=None):
    """Return the model in evaluation mode, and a function that applies its processor with no resizing."""
    processor = processor or transformers.ViTImageProcessor(size=SQUARE)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    options = {"do_resize": False, "do_center_crop": False, "return_tensors": "pt"}
    return model.eval(), lambda image: processor(image, **options)["pixel_values"]


def assert_embedding(backbone, image, expected):
    """Check the graph, and the torch module that a saved model rebuilds for a GPU."""
    assert backbone.graph
    rebuilt = Backbone(None, Backbone.from_state(backbone.state()).get_torch_network())
    expected = expected.detach().numpy()
    for actual in (backbone([image]), rebuilt([image])):
        assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)


def rewrite_weights(directory, get_name):
    """Rename each weight by `get_name`, and drop those for which it returns None."""
    weights = load_file(path := directory / "model.safetensors")
    save_file({get_name(key): value.clone() for key, value in weights.items() if get_name(key)}, path, {"format": "pt"})


@pytest.mark.parametrize("size", [None, (64, 24)])
def test_vit_classifier_gives_class_token_at_any_size(tmp_path, size):
    model, preprocess = save_repository(
        tmp_path, transformers.ViTForImageClassification(transformers.ViTConfig(**VISION))
    )
    image = create_image(*size or ())
    expected = model.vit(preprocess(image), interpolate_pos_encoding=True).last_hidden_state[:, 0]
    assert_embedding(load_backbone(tmp_path, input_size=size), image, expected)
    from_module = load_backbone(transformers.AutoModel.from_pretrained(tmp_path), input_size=size)
    np.testing.assert_allclose(from_module([image]), expected.detach(), atol=1e-3)


def test_vit_keeps_supplied_pooler(tmp_path):
    model, preprocess = save_repository(tmp_path, transformers.ViTModel(transformers.ViTConfig(**VISION)))
    assert_embedding(load_backbone(tmp_path), create_image(), model(preprocess(create_image())).pooler_output)


def test_masked_autoencoder_sees_every_patch(tmp_path):
    model, preprocess = save_repository(tmp_path, transformers.ViTMAEModel(transformers.ViTMAEConfig(**VISION)))
    model.config.mask_ratio = 0.0
    expected = model(preprocess(create_image())).last_hidden_state[:, 0]
    assert_embedding(load_backbone(tmp_path), create_image(), expected)


@pytest.mark.parametrize(("name", "options"), [("CLIP", {"projection_dim": 12}), ("Siglip", {})])
def test_dual_encoder_gives_image_features(tmp_path, name, options):
    config = getattr(transformers, f"{name}Config")(text_config=LAYERS, vision_config=VISION, **options)
    processor = getattr(transformers, f"{name}ImageProcessor")()
    model, preprocess = save_repository(tmp_path, getattr(transformers, f"{name}Model")(config), processor)
    image = create_image(64, 24)
    expected = model.get_image_features(preprocess(image), interpolate_pos_encoding=True).pooler_output
    assert_embedding(load_backbone(tmp_path, input_size="64x24"), image, expected)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MobileViT", {"crop_size": SQUARE}),
        ("ViT", {"size": SQUARE, "do_rescale": False, "image_mean": [100, 110, 120], "image_std": [50, 60, 70]}),
        ("EfficientNet", {"size": SQUARE, "include_top": True}),
    ],
)
def test_processor_options_are_obeyed(tmp_path, name, options):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    model, preprocess = save_repository(tmp_path, transformers.ViTModel(transformers.ViTConfig(**VISION)), processor)
    assert_embedding(load_backbone(tmp_path), create_image(), model(preprocess(create_image())).pooler_output)


@pytest.mark.parametrize(
    ("architecture", "model_args", "size"),
    [
        ("test_resnet", {"global_pool": "max", "output_stride": 16}, (160, 160)),
        ("test_vit", {"img_size": [64, 32]}, (64, 32)),
    ],
)
def test_timm_model_args_are_obeyed(tmp_path, architecture, model_args, size):
    model, image = timm.create_model(architecture, **model_args).eval(), create_image(*size)
    save_for_hf(model, tmp_path, model_args=model_args, safe_serialization=True)
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    maps = model.forward_features(((torch.tensor(image) / 255 - mean) / std).permute(2, 0, 1)[None])
    assert_embedding(load_backbone(tmp_path), image, model.forward_head(maps, pre_logits=True))


@pytest.mark.parametrize("get_name", [lambda key: f"backbone.{key}", lambda key: None if "cls_token" in key else key])
@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_incomplete_weights_are_refused(tmp_path, library, get_name):
    if library == "timm":
        save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    else:
        save_repository(tmp_path, transformers.ViTModel(transformers.ViTConfig(**VISION)))
    rewrite_weights(tmp_path, get_name)
    with pytest.raises(CMAEError, match=r"lacks \d+ of the weights"):
        load_backbone(tmp_path)


def test_timm_descriptor_refuses_incomplete_weights(tmp_path):
    save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    assert len(TimmStages(f"local-dir:{tmp_path}").blocks) == 3
    rewrite_weights(tmp_path, lambda key: None if key == "conv1.0.weight" else key)
    with pytest.raises(CMAEError, match="lacks 1 of the weights"):
        TimmStages(f"local-dir:{tmp_path}")


def test_saved_backbone_with_missing_weight_is_refused():
    state = Backbone.from_module(module := timm.create_model("test_resnet", num_classes=0), (32, 32)).state()
    weights = {name: tensor.numpy() for name, tensor in module.state_dict().items() if name != "bn1.bias"}
    backbone = Backbone.from_state(state | {"checkpoint": {"architecture": "timm:test_resnet", "weights": weights}})
    with pytest.raises(CMAEError, match=r"such as bn1\.bias"):
        backbone.get_torch_network()


def test_pooled_constant_is_folded():
    """Left in the graph, it makes only some compilations wrong, so this counts the pooling nodes."""
    pooling = timm.layers.AvgPool2dSame(2, 1, count_include_pad=False)
    backbone = Backbone.from_module(torch.nn.Sequential(pooling, torch.nn.Flatten()), (8, 8))
    assert [node.get_type_name() for node in backbone.graph.model.get_ops()].count("AvgPool") == 1


def test_random_module_is_refused():
    module = torch.nn.Sequential(torch.nn.FractionalMaxPool2d(2, 5), torch.nn.Flatten())
    with pytest.raises(CMAEError, match="different embeddings for one image"):
        load_backbone(module)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_revision_selects_weights(tmp_path, monkeypatch, library):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    snapshot = tmp_path / "models--owner--model" / "snapshots" / (commit := "a" * 40)
    if library == "timm":
        save_for_hf(timm.create_model("test_resnet"), snapshot, safe_serialization=True)
    else:
        save_repository(snapshot, transformers.ViTModel(transformers.ViTConfig(**VISION)))
    actual, expected = (load_backbone(source)([create_image()]) for source in (f"hf://owner/model@{commit}", snapshot))
    np.testing.assert_array_equal(actual, expected)
    with pytest.raises(CMAEError, match="Cannot load"):
        load_backbone(f"hf://owner/model@{'b' * 40}")
