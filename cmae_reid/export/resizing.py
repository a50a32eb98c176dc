"""ONNX operations that reproduce Pillow's and OpenCV's resizing.

The Resize operator differs between runtimes, especially in downscaling, so a resize is two matrix products.
Positions are computed as integers, which are exact at any floating-point precision.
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
    """Convert the graph's (1, height, width, 3) uint8 input to an `ImageTensor`."""
    shape = builder("Shape", builder.input)
    pixels = builder("Cast", builder("Transpose", builder.input, perm=[0, 3, 1, 2]), to=FLOAT)
    return ImageTensor(pixels, builder("Gather", shape, 1), builder("Gather", shape, 2))


def _add_triangle_filter(
    builder: OnnxGraphBuilder, old: str, new: str, old_length: Operand, new_length: Operand
) -> str:
    """Add Pillow's bilinear filter, whose support grows in downscaling. A unit is 1 / (2 × old_length × new_length)."""
    old_centres = builder("Mul", builder("Add", builder("Mul", old, 2), 1), new_length)
    new_centres = builder("Mul", builder("Add", builder("Mul", new, 2), 1), old_length)
    support = builder("Mul", builder("Max", old_length, new_length), 2)
    return builder("Sub", support, builder("Abs", builder("Sub", old_centres, new_centres)))


def _add_area_filter(builder: OnnxGraphBuilder, old: str, new: str, old_length: Operand, new_length: Operand) -> str:
    """Add OpenCV's area filter: the overlap of each input pixel with each output pixel."""
    old_starts, new_starts = builder("Mul", old, new_length), builder("Mul", new, old_length)
    ends = builder("Min", builder("Add", old_starts, new_length), builder("Add", new_starts, old_length))
    return builder("Sub", ends, builder("Max", old_starts, new_starts))


def _add_filter_weights(builder: OnnxGraphBuilder, kernel: Filter, old_length: Operand, new_length: Operand) -> str:
    """Add the (new_length, old_length) resampling matrix, whose rows sum to 1."""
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
    """Resize to (1, 3, height, width) as Pillow does: horizontally, then vertically, with rounding after each pass."""
    horizontal = _add_rounding(builder, _add_horizontal_resize(builder, _add_triangle_filter, image, width))
    resized = _add_rounding(
        builder, builder("MatMul", _add_filter_weights(builder, _add_triangle_filter, image.height, height), horizontal)
    )
    return builder("Reshape", resized, np.array([1, 3, height, width]))  # Makes the network's input shape static.


def add_area_resize(builder: OnnxGraphBuilder, image: ImageTensor, height: str, width: str) -> ImageTensor:
    """Downscale `image` to `height` and `width` by area averaging."""
    resized = builder(
        "MatMul",
        _add_filter_weights(builder, _add_area_filter, image.height, height),
        _add_horizontal_resize(builder, _add_area_filter, image, width),
    )
    return ImageTensor(_add_rounding(builder, resized), height, width)
