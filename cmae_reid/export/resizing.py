"""Resizing inside a graph, exactly as Pillow and OpenCV do it outside.

Runtimes disagree about their own resizing, most of all when it shrinks. Two matrix products are the same everywhere.
Positions are computed in whole numbers, which a runtime's lower precision cannot spoil.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cmae_reid.backbones.onnx_builder import FLOAT, OnnxGraphBuilder, Operand

Filter = Callable[[OnnxGraphBuilder, str, str, Operand, Operand], str]


@dataclass(frozen=True)
class ImageTensor:
    """The tensor names of an image's (1, 3, height, width) values from 0 to 255, its height and its width."""

    pixels: str
    height: Operand
    width: Operand

    def add_area(self, builder: OnnxGraphBuilder) -> str:
        return builder("Mul", self.height, self.width)


def add_input_image(builder: OnnxGraphBuilder) -> ImageTensor:
    """The graph's input, which is (1, height, width, 3) bytes."""
    shape = builder("Shape", builder.input)
    pixels = builder("Cast", builder("Transpose", builder.input, perm=[0, 3, 1, 2]), to=FLOAT)
    return ImageTensor(pixels, builder("Gather", shape, 1), builder("Gather", shape, 2))


def _add_triangle_filter(
    builder: OnnxGraphBuilder, old: str, new: str, old_length: Operand, new_length: Operand
) -> str:
    """Pillow's bilinear filter, which widens when it shrinks. A unit is 1 / (2 × old_length × new_length)."""
    old_centres = builder("Mul", builder("Add", builder("Mul", old, 2), 1), new_length)
    new_centres = builder("Mul", builder("Add", builder("Mul", new, 2), 1), old_length)
    reach = builder("Mul", builder("Max", old_length, new_length), 2)
    return builder("Sub", reach, builder("Abs", builder("Sub", old_centres, new_centres)))


def _add_area_filter(builder: OnnxGraphBuilder, old: str, new: str, old_length: Operand, new_length: Operand) -> str:
    """OpenCV's area filter: how much of a new pixel each old one covers."""
    old_starts, new_starts = builder("Mul", old, new_length), builder("Mul", new, old_length)
    ends = builder("Min", builder("Add", old_starts, new_length), builder("Add", new_starts, old_length))
    return builder("Sub", ends, builder("Max", old_starts, new_starts))


def _add_filter_weights(builder: OnnxGraphBuilder, kernel: Filter, old_length: Operand, new_length: Operand) -> str:
    """(new_length, old_length), with rows that sum to 1."""
    old = builder("Unsqueeze", builder("Range", 0, old_length, 1), np.array([0]))
    new = builder("Unsqueeze", builder("Range", 0, new_length, 1), np.array([1]))
    weights = builder("Relu", builder("Cast", kernel(builder, old, new, old_length, new_length), to=FLOAT))
    return builder("Div", weights, builder("ReduceSum", weights, np.array([1])))


def _add_rounding(builder: OnnxGraphBuilder, pixels: str) -> str:
    return builder("Floor", builder("Add", pixels, 0.5))


def _add_horizontal_resize(builder: OnnxGraphBuilder, kernel: Filter, image: ImageTensor, width: Operand) -> str:
    return builder(
        "MatMul",
        image.pixels,
        builder("Transpose", _add_filter_weights(builder, kernel, image.width, width), perm=[1, 0]),
    )


def add_bilinear_resize(builder: OnnxGraphBuilder, image: ImageTensor, height: int, width: int) -> str:
    """(1, 3, height, width). Pillow goes across and then down, and rounds to bytes after each."""
    across = _add_rounding(builder, _add_horizontal_resize(builder, _add_triangle_filter, image, width))
    down = _add_rounding(
        builder, builder("MatMul", _add_filter_weights(builder, _add_triangle_filter, image.height, height), across)
    )
    return builder("Reshape", down, np.array([1, 3, height, width]))  # So that runtimes know the network's shapes.


def add_area_resize(builder: OnnxGraphBuilder, image: ImageTensor, height: str, width: str) -> ImageTensor:
    """The picture shrunk by averaging."""
    down = builder(
        "MatMul",
        _add_filter_weights(builder, _add_area_filter, image.height, height),
        _add_horizontal_resize(builder, _add_area_filter, image, width),
    )
    return ImageTensor(_add_rounding(builder, down), height, width)
