"""Finding insertion points for adapters: the feature maps that every path through a network crosses."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise

from cmae_reid.serialization.schema import InsertionPointState

MIN_CHANNELS = 8  # A tensor with fewer channels is still the input image.
MIN_POSITIONS = 8  # A tensor with fewer positions is already pooled, so the encoders can correct it.


@dataclass(frozen=True)
class InsertionPoint:
    """A named tensor. For one image, a map has shape (channels, height, width), and tokens have (..., channels)."""

    name: str
    shape: Sequence[int]
    has_tokens: bool

    @classmethod
    def from_shape(cls, name: str, shape: Sequence[int], size: Sequence[int]) -> InsertionPoint:
        """Create a point, classified as a map or as tokens by which pair of axes has the aspect ratio of `size`."""
        if len(shape) != 3:
            return cls(name, list(shape), has_tokens=True)
        leading, trailing = (abs(math.log(rows / columns * size[1] / size[0])) for rows, columns in pairwise(shape))
        return cls(name, list(shape), has_tokens=leading < trailing)

    def to_state(self) -> InsertionPointState:
        return {"name": self.name, "shape": self.shape, "tokens": self.has_tokens}

    @classmethod
    def from_state(cls, state: InsertionPointState) -> InsertionPoint:
        return cls(state["name"], state["shape"], state["tokens"])

    @property
    def channels(self) -> int:
        return self.shape[-1 if self.has_tokens else 0]

    @property
    def positions(self) -> int:
        return math.prod(self.shape) // self.channels


@dataclass(frozen=True)
class Operation:
    """One operation that depends on the image."""

    inputs: Sequence[Hashable]
    """The keys of its input operations."""
    weighted: bool
    """Whether it is a convolution or a matrix product."""
    result: InsertionPoint | None
    """Its output, if that is a named tensor at which an adapter can be inserted."""


def find_insertion_points(steps: Mapping[Hashable, Operation]) -> list[InsertionPoint]:
    """Return the insertion points in topological order.

    A result qualifies if no skip connection crosses it. Where only activations and pooling lie between several, one
    adapter covers them all, and it goes after the last.
    """
    order = list(TopologicalSorter({key: step.inputs for key, step in steps.items()}).static_order())
    last_read = {source: index for index, key in enumerate(order) for source in steps[key].inputs}
    points: list[InsertionPoint] = []
    reach, has_weights_since_point = 0, True
    for index, key in enumerate(order):
        point = steps[key].result
        has_weights_since_point |= steps[key].weighted
        if reach <= index and point and point.channels >= MIN_CHANNELS and point.positions >= MIN_POSITIONS:
            if not has_weights_since_point:
                points.pop()
            points.append(point)
            has_weights_since_point = False
        reach = max(reach, last_read.get(key, 0))
    return points
