import logging
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import timm
import torch
from onnx import parser
from PIL import Image

from cmae_reid import CMAEError
from cmae_reid.backbones import Backbone, graph_cache, load_backbone, loading
from cmae_reid.backbones.network import Preprocessing
from cmae_reid.backbones.openvino_backend import CORE
from cmae_reid.backbones.torch_backend import TorchNetwork
from cmae_reid.features.extractor import Extractor
from cmae_reid.stores.model_files import save_model_file
from cmae_reid_torchreid.checkpoints import build_model
from cmae_reid_torchreid.extractor import detect_architecture


def write_graph_file(directory, signature, body):
    onnx.save(
        parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> g {signature} {{ {body} }}'), directory / "g.onnx"
    )
    return directory / "g.onnx"


@pytest.mark.slow
def test_load_backbone_detects_checkpoint_and_equals_torchreid(osnet, stock_osnet_extractor, people):
    backbone = load_backbone(osnet)
    np.testing.assert_allclose(backbone(people.mixed[:6]), stock_osnet_extractor(people.mixed[:6]), atol=1e-3)
    assert [point.name for point in backbone.network.insertion_points[:4]] == [
        "maxpool@0",
        "conv2.0@0",
        "conv2.1@0",
        "conv2.2.1@0",
    ]
    assert len(backbone.network.insertion_points) == 10

    # What a machine with a GPU does with a saved file.
    rebuilt = Backbone(None, Backbone.from_state(backbone.state()).get_torch_network())
    assert rebuilt.module
    np.testing.assert_allclose(rebuilt(people.sharp[:2]), stock_osnet_extractor(people.sharp[:2]), atol=1e-3)


@pytest.mark.parametrize("name", ["resnet50", "resnet50_fc512", "osnet_ain_x0_5", "pcb_p4"])
@pytest.mark.slow
def test_detect_architecture_distinguishes_weights(name):
    with torch.device("meta"):
        weights = build_model(name, classes=7).state_dict()
    assert detect_architecture(weights) == name


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_descriptor_supports_fixed_size_architecture(people, preprocess, tmp_path):
    network = build_model("hacnn").eval()
    torch.save(network.state_dict(), tmp_path / "weights")
    spec = {"name": "torchreid", "model": "hacnn", "checkpoint": str(tmp_path / "weights")}
    with torch.no_grad():
        np.testing.assert_allclose(
            Extractor([spec])(people.sharp[:2]), network(preprocess(people.sharp[:2], (160, 64))), atol=1e-4
        )
    with pytest.raises(CMAEError, match=r"fails at the size \[256, 128\]"):
        Extractor([spec | {"size": [256, 128]}])


@pytest.mark.slow
def test_load_backbone_detects_omz_by_hash_with_bgr_input(omz, people, tmp_path):
    for suffix in (".xml", ".bin"):
        shutil.copy(omz.with_suffix(suffix), tmp_path / f"renamed{suffix}")
    backbone = load_backbone(tmp_path / "renamed.xml")
    pixels = np.asarray(Image.fromarray(people.sharp[0]).resize((128, 256), Image.Resampling.BILINEAR))
    reference = CORE.compile_model(omz, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(backbone(people.sharp[:1]), reference(pixels.T[None, ::-1].swapaxes(2, 3))[0], atol=1e-3)
    assert len(backbone.network.insertion_points) == 10
    with pytest.raises(CMAEError, match="takes bgr pixels, not rgb"):
        load_backbone(omz, "rgb")


@pytest.fixture
def checkpoint_reads(build_network, tmp_path, monkeypatch):
    """The paths that a stand-in for the torchreid reader was asked to read. Every file gives the toy network."""
    paths = []

    def read_model(path):
        paths.append(path)
        return build_network(), None, {"architecture": "toy", "weights": {"bias": np.ones(2, np.float32)}}

    reader = SimpleNamespace(read_model=read_model, get_default_size=lambda _: (128, 48))
    monkeypatch.setattr(loading, "load_checkpoint_reader", lambda: reader)
    monkeypatch.setenv("CMAE_REID_CACHE", str(tmp_path / "cache"))
    (tmp_path / "toy.pth").write_bytes(b"first")
    return paths


def test_graph_cache_replaces_second_conversion(checkpoint_reads, people, tmp_path, caplog):
    converted = load_backbone(tmp_path / "toy.pth")
    caplog.set_level(logging.INFO)
    caplog.clear()
    cached = load_backbone(tmp_path / "toy.pth")
    assert len(checkpoint_reads) == 1
    assert "Using 128 × 48 input" in caplog.text
    assert cached.is_trainable
    np.testing.assert_array_equal(cached(people.mixed[:3]), converted(people.mixed[:3]))


def test_graph_cache_misses_after_change_and_is_bounded(checkpoint_reads, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_ENTRY_COUNT", 2)
    load_backbone(path := tmp_path / "toy.pth")
    (entry_path,) = (tmp_path / "cache" / "graphs").iterdir()
    entry_path.write_bytes(entry_path.read_bytes()[:-4] + b"junk")
    load_backbone(path)
    load_backbone(path, "half")
    path.write_bytes(b"other")
    load_backbone(path, "half")
    assert len(checkpoint_reads) == 4
    assert len(list(entry_path.parent.iterdir())) == 2


def test_graph_cache_is_optional(checkpoint_reads, tmp_path):
    (tmp_path / "cache").write_text("A file, where the directory should be.")
    assert load_backbone(tmp_path / "toy.pth").blocks == (32,)


@pytest.fixture
def fake_download(omz, tmp_path, monkeypatch):
    """A directory that is served on loopback in place of the makers' site."""
    (site := tmp_path / "site").mkdir()
    for suffix in (".xml", ".bin"):
        (site / omz.with_suffix(suffix).name).write_bytes(omz.with_suffix(suffix).read_bytes())
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(loading, "OMZ_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("CMAE_REID_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield site
        server.shutdown()


def test_load_backbone_downloads_omz_once(fake_download):
    assert load_backbone("omz-0277").blocks == (256,)
    shutil.rmtree(fake_download)
    assert load_backbone("omz-0277").blocks == (256,)


def test_load_backbone_discards_wrong_or_missing_download(fake_download, tmp_path):
    (weights,) = fake_download.glob("*.bin")
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(CMAEError, match="hash is not the published one"):
        load_backbone("omz-0277")
    assert [path.suffix for path in (tmp_path / "cache" / "backbones").iterdir()] == [".xml"]
    weights.unlink()
    with pytest.raises(CMAEError, match="give the path"):
        load_backbone("omz-0277")


@pytest.mark.parametrize("pixels", ["rgb", "bgr", "imagenet"])
@pytest.mark.parametrize(("shape", "axes"), [("N, 3, H, W", "2, 3"), ("1, 20, 10, 3", "1, 2")])
def test_load_backbone_applies_pixels_option(tmp_path, pixels, shape, axes):
    path = write_graph_file(
        tmp_path, f"(float[{shape}] x) => (float[N, 3] y)", f"y = ReduceMean<axes=[{axes}], keepdims=0>(x)"
    )
    colour = np.array([200, 100, 50], np.uint8)
    normalised = (colour / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    expected = {"rgb": colour, "bgr": colour[::-1], "imagenet": normalised}[pixels]
    np.testing.assert_allclose(load_backbone(path, pixels)([np.tile(colour, (9, 4, 1))])[0], expected, rtol=1e-3)


def test_load_backbone_requires_pixels_for_unknown_graph(toy_network_file, image_directory, assert_refused, tmp_path):
    arguments = (
        "fit",
        "--gallery",
        image_directory / "gallery",
        "--out",
        tmp_path / "model",
        "--backbone",
        toy_network_file,
    )
    assert_refused("Give --pixels: imagenet (RGB, normalised as in torchreid), or rgb or bgr", *arguments)
    assert_refused("imagenet", *arguments, "--pixels", "yuv")


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(float[1, 5] x) => (float[1, 5] y)", "y = Relu(x)", r"input of shape \[1,5\]"),
        ("(float[1, 1, 8, 8] x) => (float[1, 64] y)", "y = Flatten(x)", r"input of shape \[1,1,8,8\]"),
        ("(float[1, 3, 8, 8] x, float z) => (float[1, 3, 8, 8] y)", "y = Add(x, z)", "2 inputs"),
        (
            "(float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y)",
            "y = Relu(x)",
            r"output of shape \[1, 3, 8, 8\].*one vector",
        ),
        ("(float[1, 3, 8, 8] x) => (float[3, 64] y)", "y = Flatten<axis=2>(x)", "one vector"),
        ("(float[1, 3, 8, 8] x) => (int64[4, N] y)", "y = NonZero(x)", "fixed output"),
    ],
)
def test_load_backbone_refuses_unsuitable_graph(tmp_path, signature, body, message):
    with pytest.raises(CMAEError, match=message) as refusal:
        load_backbone(write_graph_file(tmp_path, signature, body), "rgb")
    assert "\n" not in str(refusal.value)


def test_load_backbone_refuses_detector(yunet):
    with pytest.raises(CMAEError, match="12 outputs"):
        load_backbone(yunet, "bgr")


@pytest.mark.parametrize("name", ["notes.onnx", "notes.xml", "notes.pth"])
@pytest.mark.parametrize("contents", [b"", b"Not a network."])
def test_load_backbone_refuses_file_without_network(image_directory, assert_refused, tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents)
    (tmp_path / "notes.bin").write_bytes(contents)
    assert_refused(
        f"{name} is not a",
        "fit",
        "--gallery",
        image_directory / "gallery",
        "--out",
        tmp_path / "m",
        "--backbone",
        tmp_path / name,
    )


def test_load_backbone_names_missing_or_truncated_weights(omz, tmp_path):
    shutil.copy(omz, tmp_path / "net.xml")
    with pytest.raises(CMAEError, match=r"net\.bin does not exist"):
        load_backbone(tmp_path / "net.xml", "bgr")
    (tmp_path / "net.bin").write_bytes(omz.with_suffix(".bin").read_bytes()[:100_000])
    with pytest.raises(CMAEError, match="incomplete"):
        load_backbone(tmp_path / "net.xml", "bgr")


@pytest.mark.slow
def test_saved_backbone_loads_without_torch_or_telemetry(adapted_backbone, tmp_path):
    save_model_file(tmp_path / "file", {"backbone": adapted_backbone.state()})
    (home := tmp_path / "home").mkdir()
    script = """if True:
        import sys, numpy as np
        def no_network(event, _):
            if event in ("socket.connect", "socket.getaddrinfo"):
                print(event)
                raise OSError
        sys.addaudithook(no_network)
        from cmae_reid.backbones import Backbone
        from cmae_reid.stores.model_files import load_model_file
        backbone = Backbone.from_state(load_model_file(sys.argv[1]).parts["backbone"])
        print(backbone([np.zeros((16, 6, 3), np.uint8)]).shape, "torch" in sys.modules)
    """
    inherited = {name: value for name, value in os.environ.items() if name not in ("CI", "OPENVINO_TELEMETRY_OPTOUT")}
    environment = inherited | {"HOME": str(home), "PATH": ""}
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "file"], env=environment)
        == b"(1, 32) False\n"
    )
    assert not list(home.iterdir())


@pytest.mark.parametrize("model", ["resnet26", "convnext_atto", "mobilenetv3_small_050", "vit_tiny_patch16_224"])
@pytest.mark.slow
def test_descriptor_graph_equals_torch(model, people, preprocess):
    torch.manual_seed(0)
    sized = {"img_size": (64, 32)} if model.startswith("vit") else {}
    stock = timm.create_model(model, features_only=True, out_indices=(1, 2), **sized).eval().requires_grad_(False)
    for parameter in stock.parameters():  # Some start at zero, which would hide their layers.
        parameter += 0.02 * torch.randn_like(parameter)
    graph = TorchNetwork(stock, Preprocessing((64, 32))).convert_to_graph()
    results = graph.compile_function(["output0", "output1"])(graph.preprocessing.resize_images(people.sharp[:3]))
    for actual, reference in zip(results, stock(preprocess(people.sharp[:3], (64, 32))), strict=True):
        assert np.linalg.norm(actual - reference.numpy()) < 1e-4 * reference.norm()


@pytest.mark.parametrize(("mean", "std", "expected"), [(0.45, 0.22, "unit"), (115.0, 58.0, "rgb"), (115.0, 1.0, "rgb")])
def test_load_backbone_refuses_double_normalisation(tmp_path, mean, std, expected):
    class Normalise(torch.nn.Module):
        def forward(self, images):
            return ((images - torch.full((3, 1, 1), mean)) / std).mean(dim=(2, 3))

    (path := tmp_path / "network.onnx").write_bytes(Backbone.from_module(Normalise(), (8, 4)).graph.definition)
    for pixels in {"imagenet", "half", "unit", "rgb"} - {expected}:
        with pytest.raises(CMAEError, match=f"normalises its own input.*Give `pixels` {expected}"):
            load_backbone(path, pixels)
    assert load_backbone(path, expected).size == (8, 4)
