"""Running an ONNX or OpenVINO graph on the CPU. Other modules import `ov` from here, with telemetry disabled."""

import hashlib
import os
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from cmae_reid.backbones.adapter import Adapter
from cmae_reid.backbones.camera_adapter import CameraAdapter
from cmae_reid.backbones.insertion_points import InsertionPoint, Operation, find_insertion_points
from cmae_reid.backbones.network import FeatureFunction, Preprocessing, build_grid_weights
from cmae_reid.backbones.onnx_builder import BYTE, FLOAT, OnnxGraphBuilder
from cmae_reid.parallel import get_cpu_count
from cmae_reid.serialization.schema import GraphState

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"  # The import itself would send an event and write an id.
import openvino as ov

CORE = ov.Core()
# The first call initialises a C++ static and releases the GIL meanwhile, so two threads that made it would deadlock.
ov.Type.f32.to_dtype()


def has_bfloat16() -> bool:
    """Return whether this processor computes in bfloat16."""
    return "BF16" in CORE.get_property("CPU", "OPTIMIZATION_CAPABILITIES")


class CompiledModel:
    """A compiled graph. Any number of threads may call it at once, and each call uses one core."""

    def __init__(self, model: ov.Model, precision: str = "f32") -> None:
        cores = get_cpu_count()
        settings = {
            # Some processors default to bfloat16, which is safe only for a network that was checked in it.
            "INFERENCE_PRECISION_HINT": precision if has_bfloat16() else "f32",
            "NUM_STREAMS": cores,
            "INFERENCE_NUM_THREADS": cores,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,
        }
        self._compiled = CORE.compile_model(model, "CPU", settings)
        self._thread = threading.local()

    def __call__(self, batch: np.ndarray, *other_batches: np.ndarray) -> list[np.ndarray]:
        """Return each output, for a batch of each input.

        Inference has batch size 1, so feature maps stay in the CPU cache, and no result can depend on the
        rest of the batch.
        """
        if not hasattr(self._thread, "request"):
            self._thread.request = self._compiled.create_infer_request()
        request = self._thread.request
        results: list[np.ndarray] = []
        for index in range(len(batch)):
            request.start_async([inputs[index : index + 1] for inputs in (batch, *other_batches)], share_inputs=True)
            request.wait()
            outputs = [tensor.data[0] for tensor in request.output_tensors]
            results = results or [np.empty((len(batch), *output.shape), np.float32) for output in outputs]
            for result, output in zip(results, outputs, strict=True):
                result[index] = output
        return results


def compile_adapter(adapter: Adapter) -> CompiledModel:
    """Return `adapter` alone, as a function of a batch of activations at its insertion point."""
    builder = OnnxGraphBuilder("values", [1, *adapter.point.shape])
    definition = builder.build_model([adapter.add_to_graph(builder, builder.input)])
    return CompiledModel(CORE.read_model(definition.SerializeToString()))


WEIGHTED_OPERATIONS = ("Convolution", "GroupConvolution", "MatMul")
ARITHMETIC: dict[str, np.ufunc] = {"Add": np.add, "Subtract": np.subtract, "Multiply": np.multiply, "Divide": np.divide}


def read_graph(definition: np.ndarray, weights: np.ndarray | None = None) -> ov.Model:
    """Read a model from the bytes of an ONNX file, or those of an OpenVINO .xml and its .bin."""
    if weights is None:
        return CORE.read_model(definition.tobytes())
    model = CORE.read_model(definition.tobytes(), weights.tobytes())
    for node in model.get_ops():  # The format needs names for layers, but not for their results.
        for output in node.outputs():
            if not output.get_names():
                output.get_tensor().set_names({f"{node.get_friendly_name()}:{output.get_index()}"})
    return model


def _fold_constant_pooling(model: ov.Model) -> None:
    """Replace each average pooling of a constant, as in timm's `AvgPool2dSame`, with its result.

    OpenVINO does not fold it, and with several streams some compilations then give wrong values.
    """
    variable_nodes: set[str] = set()
    for node in model.get_ordered_ops():
        sources = {value.get_node().get_name() for value in node.input_values()}
        if node.get_type_name() == "Parameter" or sources & variable_nodes:
            variable_nodes.add(node.get_name())
        elif node.get_type_name() == "AvgPool":
            settings = {"INFERENCE_PRECISION_HINT": "f32", "NUM_STREAMS": 1}
            run = CORE.compile_model(ov.Model([node.output(0)], []).clone(), "CPU", settings)
            node.output(0).replace(ov.opset13.constant(run()[0]).output(0))


@dataclass(frozen=True, eq=False)
class OpenVinoNetwork:
    """A `Network` that needs no torch."""

    definition: np.ndarray
    """The bytes of an ONNX file, or of an OpenVINO .xml."""
    weights: np.ndarray | None
    """The bytes of the .bin that goes with an .xml."""
    preprocessing: Preprocessing
    insertion_points: Sequence[InsertionPoint] = ()

    device = "cpu"

    @cached_property
    def model(self) -> ov.Model:
        """The graph, for one image at a time. Threads that race here each build a complete, equivalent model."""
        model, size = read_graph(self.definition, self.weights), self.preprocessing.size
        model.reshape([1, *size, 3] if self.preprocessing.channels_last else [1, 3, *size])
        for node in model.get_ops():
            # A read of a tensor's shape would look like a skip connection across an insertion point.
            if node.get_type_name() == "ShapeOf" and node.input(0).get_partial_shape().is_static:
                shape = ov.opset13.constant(np.array(node.input(0).get_shape()), node.get_element_type())
                node.output(0).replace(shape.output(0))
        _fold_constant_pooling(model)
        return model

    @cached_property
    def outputs(self) -> dict[str, list[int]]:
        return {output.get_any_name(): list(output.get_shape())[1:] for output in self.model.outputs}

    @cached_property
    def digest(self) -> str:
        files = (file.tobytes() for file in (self.definition, self.weights) if file is not None)
        return hashlib.sha256(b"".join(files)).hexdigest()

    def measure_input_normalisation(self) -> tuple[float, float]:
        """Return the gain and offset, averaged over channels, of the constant arithmetic that starts the graph."""
        values, tensor = np.array([0.0, 1.0]), self.model.input()
        while len(consumers := list(tensor.get_target_inputs())) == 1:
            node = consumers[0].get_node()
            if operation := ARITHMETIC.get(node.get_type_name()):
                input_index = consumers[0].get_index()
                constant = _get_constant_mean(node.input_value(1 - input_index).get_node())
                if constant is None or (input_index == 1 and operation not in (np.add, np.multiply)):
                    break
                values = operation(values, constant)
            elif node.get_type_name() not in ("Convert", "Transpose", "Gather"):
                break
            tensor = node.output(0)
        return float(values[1] - values[0]) or 1.0, float(values[0])

    def detect_insertion_points(self, names: Sequence[str] | None = None) -> list[InsertionPoint]:
        """Find insertion points, among all tensors or only those named."""
        if names is None and self.weights is None:
            # OpenVINO gives one tensor the names of all its copies. Only the first is sure to feed every later layer.
            names = [
                name for node in onnx.load_from_string(self.definition.tobytes()).graph.node for name in node.output
            ]
        rank = {
            name: index for index, name in enumerate(sorted(_map_tensor_names(self.model)) if names is None else names)
        }
        steps: dict[Hashable, Operation] = {}
        for node in self.model.get_ordered_ops():
            sources = [value.get_node().get_name() for value in node.input_values()]
            sources = [source for source in sources if source in steps]
            if sources or node.get_type_name() == "Parameter":
                steps[node.get_name()] = Operation(
                    sources, node.get_type_name() in WEIGHTED_OPERATIONS, self._to_insertion_point(node, rank)
                )
        return find_insertion_points(steps)

    def _to_insertion_point(self, node: ov.Node, rank: dict[str, int]) -> InsertionPoint | None:
        output = node.output(0)
        names = output.get_names() & rank.keys()
        if (
            not names
            or any(other.get_target_inputs() for other in node.outputs()[1:])
            or output.get_partial_shape().is_dynamic
        ):
            return None
        shape = list(output.get_shape())
        if len(shape) not in (3, 4) or shape[0] != 1 or not output.get_element_type().is_real():
            return None
        return InsertionPoint.from_shape(min(names, key=rank.__getitem__), shape[1:], self.preprocessing.size)

    def compile_function(self, results: Sequence[str], start: InsertionPoint | None = None) -> CompiledModel:
        """A function with one result is kept, because the steps of a fit share the layers between two points."""
        if len(results) > 1:
            return self._compile_layers(results, start)
        key = results[0], start.name if start else None
        if key not in self._compiled_layers:  # Threads that race here each compile an equivalent function.
            self._compiled_layers[key] = self._compile_layers(results, start)
        return self._compiled_layers[key]

    @cached_property
    def _compiled_layers(self) -> dict[tuple[str, str | None], CompiledModel]:
        return {}

    def _compile_layers(self, results: Sequence[str], start: InsertionPoint | None) -> CompiledModel:
        if start:
            builder = OnnxGraphBuilder("values", [1, *start.shape])
            builder.begin_invocation()
            builder.write_tensor(start.name, builder.input)
        else:
            builder = self._create_image_builder()
        return CompiledModel(self.merge_graphs(builder, [self.read_tensor(builder, name) for name in results]))

    def compile_features(
        self,
        stripe_points: Sequence[InsertionPoint],
        stripes: int,
        adapters: Sequence[Adapter],
        camera_adapters: Sequence[CameraAdapter],
        precision: str,
    ) -> FeatureFunction:
        if not (stripe_points or adapters or camera_adapters) and precision == "f32":
            embed = self.compile_function(list(self.outputs))
            return lambda images, _: embed(self.preprocessing.resize_images(images))[0].reshape(len(images), -1)
        builder = self._create_image_builder()
        camera = builder.add_camera_input()
        for adapter in adapters:
            self.add_adapter(builder, adapter)
        for camera_adapter in camera_adapters:
            self.add_adapter(builder, camera_adapter, camera=camera)
        model = self.merge_graphs(builder, [self.add_features(builder, stripe_points, stripes)])
        run = CompiledModel(model, precision)
        return lambda images, cameras: run(self.preprocessing.resize_images(images), cameras)[0]

    def _create_image_builder(self) -> OnnxGraphBuilder:
        builder = OnnxGraphBuilder("image", [1, *self.preprocessing.size, 3], BYTE)
        self.add_input(builder, builder("Cast", builder("Transpose", builder.input, perm=[0, 3, 1, 2]), to=FLOAT))
        return builder

    def add_adapter(self, builder: OnnxGraphBuilder, adapter: Adapter | CameraAdapter, **tensors: Any) -> None:
        """Put an adapter at its insertion point, in the builder's current run. `tensors` are passed on to it."""
        values = self.read_tensor(builder, adapter.point.name)
        builder.write_tensor(adapter.point.name, adapter.add_to_graph(builder, values, **tensors))

    def add_features(self, builder: OnnxGraphBuilder, stripe_points: Sequence[InsertionPoint], stripes: int) -> str:
        """Return the (batch, width) embedding and stripes of the builder's current run."""
        blocks = [self.read_tensor(builder, name) for name in self.outputs]
        for point in stripe_points:
            down, across = build_grid_weights(point.shape[1], point.shape[2], stripes)
            flat_map = builder("Reshape", self.read_tensor(builder, point.name), np.array([0, point.channels, -1]))
            means = builder("MatMul", flat_map, np.kron(down.T, across))
            blocks.append(builder("Mul", builder("Sign", means), builder("Sqrt", builder("Abs", means))))
        return builder("Concat", *(builder("Reshape", block, np.array([0, -1])) for block in blocks), axis=1)

    def add_input(self, builder: OnnxGraphBuilder, pixels: str) -> None:
        """Begin a run of the network on RGB values from 0 to 255, of shape (1, 3, height, width)."""
        factor, offset = self.preprocessing.compute_affine()
        values = builder("Add", builder("Mul", pixels, factor), offset)
        if self.preprocessing.bgr:
            values = builder("Gather", values, np.array([2, 1, 0]), axis=1)
        if self.preprocessing.channels_last:
            values = builder("Transpose", values, perm=[0, 2, 3, 1])
        builder.begin_invocation()
        builder.write_tensor(self.model.input().get_any_name(), values)

    def read_tensor(self, builder: OnnxGraphBuilder, name: str) -> str:
        """Return the name of an output or an insertion point, in the builder's current run."""
        shapes = self.outputs | {point.name: list(point.shape) for point in self.insertion_points}
        return builder.read_tensor(name, shapes[name])

    def merge_graphs(self, builder: OnnxGraphBuilder, results: Sequence[str]) -> ov.Model:
        """Merge the builder's operations and the network into one graph, without layers that no result needs."""
        written = [name for invocation in builder.invocations for name in invocation.writes.values()]
        additions = CORE.read_model(builder.build_model(list(dict.fromkeys([*results, *written]))).SerializeToString())
        result_nodes = [additions.get_results()[additions.get_result_index(additions.output(name))] for name in results]
        for invocation in builder.invocations:
            network = self.model.clone()
            tensors = _map_tensor_names(network)
            for name, value in invocation.writes.items():
                source = additions.output(value).get_node().input_value(0)
                _replace_source(tensors[name], ov.opset13.convert(source, tensors[name].get_element_type()).output(0))
            for name, value in invocation.reads.items():
                _replace_source(additions.input(value), ov.opset13.convert(tensors[name], ov.Type.f32).output(0))
        return ov.Model(result_nodes, [additions.input(tensor.name).get_node() for tensor in builder.inputs])

    def to_state(self) -> GraphState:
        return {
            "definition": self.definition,
            "weights": self.weights,
            "preprocessing": self.preprocessing.to_state(),
            "cuts": [point.to_state() for point in self.insertion_points],
        }

    @classmethod
    def from_state(cls, state: GraphState) -> OpenVinoNetwork:
        points = [InsertionPoint.from_state(point) for point in state["cuts"]]
        preprocessing = Preprocessing.from_state(state["preprocessing"])
        return cls(state["definition"], state["weights"], preprocessing, points)


def _get_constant_mean(node: ov.Node) -> float | None:
    """Return the mean of a constant of at most one value for each colour, or None for any other node."""
    while node.get_type_name() in ("Convert", "Reshape", "Unsqueeze"):
        node = node.input_value(0).get_node()
    values = node.get_vector() if node.get_type_name() == "Constant" else []
    return float(np.mean(values)) if 1 <= len(values) <= 3 else None


def _map_tensor_names(model: ov.Model) -> dict[str, ov.Output]:
    nodes = (node for node in model.get_ops() if node.get_type_name() != "Result")
    return {name: output for node in nodes for output in node.outputs() for name in output.get_names()}


def _replace_source(old: ov.Output, new: ov.Output) -> None:
    for reader in old.get_target_inputs():
        reader.replace_source_output(new)
