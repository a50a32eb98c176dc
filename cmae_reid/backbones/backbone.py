"""`Backbone`: a frozen network with its adapters, as a descriptor."""

import hashlib
import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from cmae_reid.arrays import compute_bin_centres, count_pixels
from cmae_reid.backbones.adapter import AdapterSet, select_adapter_set
from cmae_reid.backbones.architectures import rebuild_module
from cmae_reid.backbones.camera_adapter import CameraAdapter
from cmae_reid.backbones.insertion_points import InsertionPoint
from cmae_reid.backbones.network import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    FeatureFunction,
    Network,
    Preprocessing,
    get_first_line,
)
from cmae_reid.backbones.openvino_backend import OpenVinoNetwork
from cmae_reid.devices import resolve_device
from cmae_reid.errors import InputError, format_option
from cmae_reid.serialization.schema import BackboneState, CheckpointState

if TYPE_CHECKING:
    import torch

    from cmae_reid.backbones.torch_backend import TorchNetwork


def check_embedding(shapes: Sequence[list[int]], source: object) -> None:
    """Raise unless `shapes`, a network's output shapes for a batch of one, describe exactly one vector."""
    if len(shapes) != 1 or shapes[0][:1] != [1] or sum(length > 1 for length in shapes[0]) != 1:
        description = f"{len(shapes)} outputs" if len(shapes) != 1 else f"an output of shape {shapes[0]} for one image"
        raise InputError(f"{source} has {description}. A backbone must give one vector an image, and nothing else.")


class Backbone:
    """Maps RGB images, at their native size, to embeddings. `load_backbone` and `from_module` create one.

    Args:
        graph: The network as a graph, which OpenVINO runs on the CPU.
        module: The network in torch, which is used on a GPU and where there is no graph.
        sets: The adapters for each size of image, from the smallest up.
        stripes: How many horizontal stripes to pool from inner maps, as blocks after the embedding.
        checkpoint: The architecture and the weights, from which the module can be rebuilt.
        camera_adapters: The adapters for images that get none of `sets`.
        precision: "f32", or "bf16" for the graph on processors that have it.
    """

    def __init__(
        self,
        graph: OpenVinoNetwork | None,
        module: TorchNetwork | None = None,
        sets: Sequence[AdapterSet] = (),
        stripes: int = 0,
        checkpoint: CheckpointState | None = None,
        camera_adapters: Sequence[CameraAdapter] = (),
        precision: str = "f32",
    ) -> None:
        self.graph, self.module, self.checkpoint = graph, module, checkpoint
        self.precision = precision
        self.sets, self.stripes, self.camera_adapters = tuple(sets), stripes, tuple(camera_adapters)
        self.size = (self.network.preprocessing.size[0], self.network.preprocessing.size[1])
        # Compiling is slow, so copies share the results. Those of a set of adapters last only as long as it does.
        self._compiled: WeakKeyDictionary[object, dict[object, FeatureFunction]] = WeakKeyDictionary()
        self._compile_lock = threading.Lock()

    @classmethod
    def from_module(
        cls,
        module: torch.nn.Module,
        size: Sequence[int],
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        stripes: int = 0,
        device: str = "auto",
        bgr: bool = False,
    ) -> Backbone:
        """Create a backbone from a copy of `module`, which takes normalised RGB or `bgr` images of `size`.

        `size` is (height, width). If the module cannot be converted to a graph, it runs in torch, and a saved file
        holds its adapters but not the module.
        """
        from cmae_reid.backbones.torch_backend import TorchNetwork

        name = type(module).__name__
        try:
            network = TorchNetwork(module, Preprocessing(list(size), list(mean), list(std), bgr))
            outputs, points = network.outputs, network.insertion_points
            is_deterministic = network.is_deterministic()
        except Exception as error:  # This runs the user's code, which can fail in any way.
            raise InputError(
                f"A copy of {name} fails on a {size[0]} × {size[1]} image: {get_first_line(error)}"
            ) from None
        check_embedding([[1, *shape] for shape in outputs.values()], name)
        if not is_deterministic:
            raise InputError(f"{name} gives different embeddings for one image, even in evaluation mode.")
        return cls(network.convert_to_graph(points), network, stripes=stripes).to_device(device)

    @property
    def device(self) -> str:
        """Where the network runs: "cpu" or "cuda:N"."""
        return self.module.device if self.module else "cpu"

    @property
    def is_trainable(self) -> bool:
        """Whether torch can run the network, which is otherwise only a graph."""
        return bool(self.module or self.checkpoint)

    @property
    def network(self) -> Network:
        """The runtime in use."""
        network = self.graph if self.graph and self.device == "cpu" else self.module
        assert network
        return network

    @property
    def insertion_points(self) -> Sequence[InsertionPoint]:
        """The insertion points that both runtimes have."""
        return (self.graph or self.network).insertion_points

    @property
    def stripe_points(self) -> list[InsertionPoint]:
        """Where stripes are pooled: the last map of each size."""
        last = {tuple(point.shape[1:]): point for point in self.insertion_points if not point.has_tokens}
        return list(last.values()) if self.stripes else []

    @property
    def blocks(self) -> tuple[int, ...]:
        """The width of the embedding, then of each block of stripes."""
        (shape,) = self.network.outputs.values()
        return math.prod(shape), *(point.channels * self.stripes for point in self.stripe_points)

    @property
    def heights(self) -> np.ndarray:
        """The (width,) relative height that each value comes from, or NaN for a global value."""
        stripes = (np.tile(compute_bin_centres(self.stripes), point.channels) for point in self.stripe_points)
        return np.concatenate([np.full(self.blocks[0], np.nan), *stripes])

    def _replace_attributes(self, **attributes: Any) -> Backbone:
        other = object.__new__(Backbone)
        vars(other).update(vars(self), **attributes)
        return other

    def with_adapters(self, sets: Sequence[AdapterSet]) -> Backbone:
        """Return a copy with `sets` in place of its own adapter sets."""
        return self._replace_attributes(sets=tuple(sets))

    def with_camera_adapters(self, adapters: Sequence[CameraAdapter]) -> Backbone:
        """Return a copy with these camera adapters in place of its own."""
        return self._replace_attributes(camera_adapters=tuple(adapters))

    def with_stripes(self, stripes: int) -> Backbone:
        """Return a copy that also pools this many horizontal stripes from its feature maps."""
        return self._replace_attributes(stripes=stripes)

    def with_precision(self, precision: str) -> Backbone:
        """Return a copy whose graph computes in "f32" or, on processors that have it, in "bf16"."""
        return self._replace_attributes(precision=precision)

    def plain(self) -> Backbone:
        """Return a copy in float32 with no adapters and no stripes."""
        return self._replace_attributes(sets=(), camera_adapters=(), stripes=0, precision="f32")

    def get_torch_network(self) -> TorchNetwork | None:
        """Return the network in torch, or None if it exists only as a graph."""
        if self.module or not self.checkpoint:
            return self.module
        return _rebuild_network(self.checkpoint, self.network.preprocessing)

    def to_device(self, device: str) -> Backbone:
        """Return a backbone that runs on "cpu", "cuda" or "cuda:N". "auto" takes a GPU if torch can run it there."""
        resolved = resolve_device("cpu" if device == "auto" and not self.is_trainable else device)
        if resolved == self.device:
            return self
        if not (module := self.get_torch_network()):
            raise InputError(
                f"{format_option('device')} is {device}, but this backbone is a graph, which runs on the CPU only."
            )
        return self._replace_attributes(module=module.to_device(resolved))

    def __call__(
        self, images: Sequence[np.ndarray], areas: Sequence[float] | None = None, cameras: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (images, sum(blocks)) features.

        Args:
            areas: The number of pixels that chooses each image's adapters, if not its own.
            cameras: (images,) indices into the camera adapters. By default, the last.
        """
        if areas is None:
            areas = [count_pixels(image) for image in images]
        if cameras is None:
            cameras = np.full(len(images), len(self.camera_adapters[0].scales) - 1 if self.camera_adapters else 0)
        image_sets = [select_adapter_set(self.sets, area) for area in areas]
        rows = np.empty((len(images), sum(self.blocks)), np.float32)
        for adapters in dict.fromkeys(image_sets):
            indices = [index for index, adapter_set in enumerate(image_sets) if adapter_set is adapters]
            rows[indices] = self._get_compiled(adapters)([images[index] for index in indices], cameras[indices])
        return rows

    def _get_compiled(self, adapter_set: AdapterSet | None) -> FeatureFunction:
        adapters, camera_adapters = (adapter_set.adapters, ()) if adapter_set else ((), self.camera_adapters)
        with self._compile_lock:
            functions = self._compiled.setdefault(adapter_set or next(iter(camera_adapters), self.network), {})
            key = self.stripes, self.device, self.precision
            if key not in functions:
                functions[key] = self.network.compile_features(
                    self.stripe_points, self.stripes, adapters, camera_adapters, self.precision
                )
            return functions[key]

    def get_cache_key(self, area: float, camera: int = -1) -> str:
        """Return a key for every input to the features of an image with `area` and `camera`, except its pixels."""
        adapters, camera_digest = select_adapter_set(self.sets, area), hashlib.sha256()
        for adapter in () if adapters else self.camera_adapters:
            camera_digest.update(adapter.scales[camera].tobytes() + adapter.offsets[camera].tobytes())
        network = self.network.digest, self.network.preprocessing, self.precision
        return repr([*network, self.stripes, adapters and adapters.digest, camera_digest.hexdigest()])

    def state(self) -> BackboneState:
        """Return arrays and JSON values, from which `from_state` needs no other file."""
        return {
            "graph": self.graph.to_state() if self.graph else None,
            "sets": [adapter_set.to_state() for adapter_set in self.sets],
            "stripes": self.stripes,
            "checkpoint": self.checkpoint,
            "preprocessing": self.network.preprocessing.to_state(),
            "camera_adapters": [adapter.to_state() for adapter in self.camera_adapters],
            "precision": self.precision,
        }

    @classmethod
    def from_state(cls, state: BackboneState, device: str = "cpu") -> Backbone:
        """Rebuild a backbone from the result of `state`."""
        graph = module = None
        if state["graph"]:
            graph = OpenVinoNetwork.from_state(state["graph"])
        elif state["checkpoint"] and state["preprocessing"]:
            module = _rebuild_network(state["checkpoint"], Preprocessing.from_state(state["preprocessing"]))
        else:
            raise InputError(
                "This model's backbone could not be turned into a graph, so the file does not hold it. "
                "Use ProbeEncoder and GalleryEncoder with your torch model."
            )
        sets = [AdapterSet.from_state(item) for item in state["sets"]]
        camera_adapters = [CameraAdapter.from_state(item) for item in state["camera_adapters"]]
        backbone = cls(graph, module, sets, state["stripes"], state["checkpoint"], camera_adapters, state["precision"])
        return backbone.to_device(device)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.graph or self.checkpoint:
            return Backbone.from_state, (self.state(), "cpu" if self.device == "cpu" else "auto")
        return Backbone, (None, self.module, self.sets, self.stripes, None, self.camera_adapters)


def _rebuild_network(checkpoint: CheckpointState, preprocessing: Preprocessing) -> TorchNetwork:
    from cmae_reid.backbones.torch_backend import TorchNetwork

    return TorchNetwork(rebuild_module(checkpoint, preprocessing.size), preprocessing)
