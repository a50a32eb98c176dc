"""A network as a torch module: for a GPU, and for the few networks that cannot be turned into a graph."""

import copy
import hashlib
import io
import logging
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
import torch
from torch.nn import functional

from cmae_reid.arrays import iterate_chunks
from cmae_reid.backbones.adapter import Adapter
from cmae_reid.backbones.camera_adapter import CameraAdapter
from cmae_reid.backbones.insertion_points import InsertionPoint, Operation, find_insertion_points
from cmae_reid.backbones.network import (
    BatchFunction,
    FeatureFunction,
    Preprocessing,
    build_grid_weights,
    get_first_line,
)
from cmae_reid.backbones.openvino_backend import OpenVinoNetwork
from cmae_reid.parallel import GPU_BATCH_SIZE

log = logging.getLogger(__name__)
CPU_BATCH_SIZE = 16
TOLERANCE = 1e-2  # Relative error: above a GPU's rounding error, and below that of a wrong export.
WEIGHTED_OPERATIONS = ("Convolution", "Addmm", "Mm", "Bmm")
OutputHook = Callable[[str, torch.Tensor], torch.Tensor]
_export_lock = threading.Lock()  # torch's exporter keeps its state in globals.


@contextmanager
def hook_outputs(module: torch.nn.Module, visit: OutputHook, names: Sequence[str] | None = None) -> Iterator[None]:
    """Pass what layers return through `visit`, during one run of the module. No other thread may run it meanwhile.

    A result's name is the layer's and the number of the call, as in "layer1.0.relu@2", because layers get reused.
    """
    calls: Counter[str] = Counter()

    def call_hook(path: str, _: torch.nn.Module, __: Any, result: Any) -> Any:
        name = f"{path}@{calls[path]}"
        calls[path] += 1
        is_requested = isinstance(result, torch.Tensor) and (names is None or name in names)
        return visit(name, result) if is_requested else result

    paths = None if names is None else {name.rpartition("@")[0] for name in names}
    with ExitStack() as hooks:
        for path, layer in module.named_modules():
            if paths is None or path in paths:
                hooks.enter_context(layer.register_forward_hook(partial(call_hook, path)))
        yield


def unwrap_module(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module without a `DataParallel` or `DistributedDataParallel` wrapper."""
    spread = isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel)
    return module.get_submodule("module") if spread else module


class _EarlyExit(Exception):
    """Ends a run early, once the requested activations are known."""


class _WithInsertionPoints(torch.nn.Module):
    """Also returns the insertion points, which gives them their names in the exported graph."""

    def __init__(self, module: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.module, self.names = module, names

    def forward(self, images: torch.Tensor) -> list[torch.Tensor]:
        seen: dict[str, torch.Tensor] = {}
        with hook_outputs(self.module, seen.setdefault, self.names):
            outputs = _to_list(self.module(images))
        return [*outputs, *(seen[name] for name in self.names)]


def _to_list(outputs: Any) -> list[torch.Tensor]:
    """Return `outputs` as a list. Of a Hugging Face model's named tensors, only the embedding is returned."""
    if isinstance(outputs, Mapping) and "last_hidden_state" in outputs:
        embeddings = [outputs[key] for key in ("image_embeds", "pooler_output") if key in outputs]
        return embeddings[:1] or [outputs["last_hidden_state"][:, 0]]
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


@contextmanager
def _disable_tf32() -> Iterator[None]:
    """Disable TF32, cuDNN's default, whose 10-bit mantissa would make a GPU's codes differ from the CPU's."""
    settings = torch.backends.cudnn.conv, torch.backends.cuda.matmul  # type: ignore[attr-defined]
    previous = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = "ieee"
        yield
    finally:
        for setting, precision in zip(settings, previous, strict=True):
            setting.fp32_precision = precision


class TorchNetwork:
    """A `Network` that runs a frozen copy of a torch module on `device`."""

    def __init__(self, module: torch.nn.Module, preprocessing: Preprocessing, device: str = "cpu") -> None:
        self.module = copy.deepcopy(unwrap_module(module)).eval().requires_grad_(False).to(device)
        self.preprocessing, self.device = preprocessing, device
        self._batch_size = CPU_BATCH_SIZE if device == "cpu" else GPU_BATCH_SIZE
        self._run_lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchNetwork, (self.module, self.preprocessing, self.device)

    def to_device(self, device: str) -> TorchNetwork:
        """Return a copy on "cpu" or "cuda:N"."""
        return TorchNetwork(self.module, self.preprocessing, device)

    def _create_sample_batch(self) -> np.ndarray:
        return np.random.default_rng(0).integers(256, size=(1, *self.preprocessing.size, 3), dtype=np.uint8)

    def _preprocess_batch(self, images: np.ndarray) -> torch.Tensor:
        return self.normalise_pixels(torch.tensor(images, device=self.device).permute(0, 3, 1, 2)).contiguous()

    def normalise_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        """Return the network's input for (images, 3, height, width) values from 0 to 255."""
        factor, offset = (torch.tensor(values, device=self.device) for values in self.preprocessing.compute_affine())
        normalised = pixels * factor + offset
        return normalised.flip(1) if self.preprocessing.bgr else normalised

    def resize_images(self, images: Sequence[np.ndarray]) -> torch.Tensor:
        """Return (images, 3, height, width) values from 0 to 255, resized on the device with Pillow's filter."""
        size = tuple(self.preprocessing.size)
        pixels = torch.empty((len(images), 3, *size), device=self.device)
        indices_by_shape = defaultdict(list)
        for index, image in enumerate(images):
            indices_by_shape[image.shape].append(index)
        for indices in indices_by_shape.values():
            batch = torch.from_numpy(np.stack([images[index] for index in indices])).to(self.device)
            batch = batch.permute(0, 3, 1, 2).float()
            for step_size in (
                (batch.shape[2], size[1]),
                size,
            ):  # Pillow resizes the width, then the height, rounding each.
                batch = (functional.interpolate(batch, step_size, mode="bilinear", antialias=True) + 0.5).floor()
            pixels[indices] = batch
        return pixels

    def run_module(self, inputs: torch.Tensor, visit: OutputHook, names: Sequence[str]) -> list[torch.Tensor]:
        """Return the module's outputs, with the tensors in `names` passed through `visit`. A lock serialises calls."""
        with self._run_lock, _disable_tf32(), hook_outputs(self.module, visit, names):
            return _to_list(self.module(inputs))

    @cached_property
    def outputs(self) -> dict[str, list[int]]:
        with self._run_lock:
            results = _to_list(self.module(self._preprocess_batch(self._create_sample_batch())))
        return {f"output{index}": list(result.shape[1:]) for index, result in enumerate(results)}

    def is_deterministic(self) -> bool:
        """Return whether two runs on one image give the same outputs."""
        with self._run_lock:
            first, second = (
                _to_list(self.module(self._preprocess_batch(self._create_sample_batch()))) for _ in range(2)
            )
        return all(torch.allclose(*pair, atol=1e-5, equal_nan=True) for pair in zip(first, second, strict=True))

    @cached_property
    def digest(self) -> str:
        weights = (tensor.cpu().numpy().tobytes() for tensor in self.module.state_dict().values())
        return hashlib.sha256(b"".join([repr(self.module).encode(), *weights])).hexdigest()

    @cached_property
    def insertion_points(self) -> list[InsertionPoint]:
        """Found in the autograd graph of one forward pass, which supports any control flow in `forward`."""
        named: dict[Hashable, InsertionPoint] = {}

        def record_output(name: str, result: torch.Tensor) -> torch.Tensor:
            if result.ndim in (3, 4) and len(result) == 1:
                named.setdefault(
                    result.grad_fn, InsertionPoint.from_shape(name, result.shape[1:], self.preprocessing.size)
                )
            return result

        with self._run_lock, torch.inference_mode(False), torch.enable_grad(), hook_outputs(self.module, record_output):
            embedding = _to_list(
                self.module(self._preprocess_batch(self._create_sample_batch()).requires_grad_().clone())
            )[0]
        steps: dict[Hashable, Operation] = {}
        pending = [embedding.grad_fn] if embedding.grad_fn else []
        while pending:
            if (node := pending.pop()) not in steps:
                sources = [source for source, _ in node.next_functions if source]
                steps[node] = Operation(sources, node.name().startswith(WEIGHTED_OPERATIONS), named.get(node))
                pending += sources
        return find_insertion_points(steps)

    def compile_function(self, results: Sequence[str], start: InsertionPoint | None = None) -> BatchFunction:
        def run_batches(batch: np.ndarray) -> list[np.ndarray]:
            with torch.inference_mode():
                slices = iterate_chunks(len(batch), 1, self._batch_size)
                parts = [self._run_batch(batch[part], results, start) for part in slices]
            return [np.concatenate([part[name] for part in parts]) for name in results]

        return run_batches

    def _run_batch(
        self, batch: np.ndarray, results: Sequence[str], start: InsertionPoint | None
    ) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}

        def intercept_output(name: str, values: torch.Tensor) -> torch.Tensor:
            if start and name == start.name:
                values = torch.tensor(batch, device=self.device, dtype=values.dtype)
            if name in results:
                found[name] = values.cpu().numpy().copy()
            if len(found) == len(results):
                raise _EarlyExit
            return values

        # A forward pass cannot begin at `start`, so dummy images run up to it and the hook replaces the activations.
        images = self._create_sample_batch().repeat(len(batch), axis=0) if start else batch
        output_names = list(self.outputs)
        names = [*results, *([start.name] if start else [])]
        with suppress(_EarlyExit):
            outputs = self.run_module(self._preprocess_batch(images), intercept_output, names)
            found.update(zip(output_names, (output.cpu().numpy() for output in outputs), strict=True))
        return found

    def compile_features(
        self,
        stripe_points: Sequence[InsertionPoint],
        stripes: int,
        adapters: Sequence[Adapter],
        camera_adapters: Sequence[CameraAdapter],
        precision: str,
    ) -> FeatureFunction:
        by_size = {adapter.point.name: adapter for adapter in adapters}
        by_camera = {adapter.point.name: adapter for adapter in camera_adapters}
        grids = {point.name: build_grid_weights(point.shape[1], point.shape[2], stripes) for point in stripe_points}

        @torch.inference_mode()
        def extract_batch(images: Sequence[np.ndarray], cameras: np.ndarray) -> np.ndarray:
            stripe_blocks = {}

            def adapt_and_pool(name: str, values: torch.Tensor) -> torch.Tensor:
                if name in by_size:
                    values = by_size[name](values)
                if name in by_camera:
                    values = by_camera[name](values, cameras)
                if name in grids:
                    down, across = map(values.new_tensor, grids[name])
                    means = (values * across.T).sum(dim=3) @ down.T
                    stripe_blocks[name] = means.sign() * means.abs().sqrt()
                return values

            inputs = self.normalise_pixels(self.resize_images(images))
            blocks = self.run_module(inputs, adapt_and_pool, [*by_size, *by_camera, *grids])
            blocks += [stripe_blocks[name] for name in grids]
            return torch.cat([block.flatten(1) for block in blocks], dim=1).cpu().numpy()

        def extract_features(images: Sequence[np.ndarray], cameras: np.ndarray) -> np.ndarray:
            slices = iterate_chunks(len(images), 1, self._batch_size)
            return np.concatenate([extract_batch(images[part], cameras[part]) for part in slices])

        return extract_features

    def convert_to_graph(self, points: Sequence[InsertionPoint] = ()) -> OpenVinoNetwork | None:
        """Return the network as an ONNX graph with these insertion points, or None if conversion fails."""
        names = [point.name for point in points]
        try:
            graph = OpenVinoNetwork(self.export_onnx(names), None, self.preprocessing)
            graph = replace(graph, insertion_points=graph.detect_insertion_points(names))
            torch_outputs, graph_outputs = (
                network.compile_function(list(self.outputs))(self._create_sample_batch()) for network in (self, graph)
            )
            for expected, result in zip(torch_outputs, graph_outputs, strict=True):
                if not np.linalg.norm(result - expected) <= TOLERANCE * np.linalg.norm(expected):
                    raise ValueError("the graph gives other values")
        except Exception as error:  # Tracing runs the user's code, which can fail in any way.
            name = type(self.module).__name__
            log.warning("%s cannot be turned into a graph (%s), so it runs in torch.", name, get_first_line(error))
            return None
        return graph

    def export_onnx(self, points: Sequence[str], dynamic_batch: bool = False) -> np.ndarray:
        """Return the bytes of an ONNX file, in which the insertion `points` are named tensors."""
        file = io.BytesIO()
        # The tracing exporter takes a second where the newer one takes many, and it lets hooks name tensors.
        with _export_lock, self._run_lock, warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch._C._jit_set_onnx_log_enabled(False)  # Otherwise a failure prints the whole traced graph.
            torch.onnx.export(
                _WithInsertionPoints(self.module, points).eval(),
                (self._preprocess_batch(self._create_sample_batch()),),
                file,  # type: ignore[arg-type]
                input_names=["input"],
                output_names=[*self.outputs, *points],
                dynamic_axes={"input": {0: "batch"}} if dynamic_batch else None,
                opset_version=17,
                dynamo=False,
            )
        model = onnx.load_from_string(file.getvalue())
        del model.graph.output[len(self.outputs) :]
        return np.frombuffer(model.SerializeToString(), np.uint8)
