"""The ridge regression that gives one adapter."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import scipy.linalg

from cmae_reid import tuning
from cmae_reid.backbones.adapter import Adapter
from cmae_reid.backbones.insertion_points import InsertionPoint

MAX_TOKEN_BANDS = 256
BATCH_SIZE = 32


def solve_ridge(batches: Iterator[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the ridge regression's weights, (inputs, targets), and bias, (targets,).

    Each batch is a pair of (rows, inputs) and (rows, targets). The penalty is a fraction of the inputs' mean scatter.
    It is equivalent to training on infinitely many noisy copies of the inputs: marginalised noise.
    """
    first = next(batches)
    origin = first[0].mean(axis=0)  # Shifting by an approximate mean avoids cancellation in float32.
    width, outputs = first[0].shape[1], first[1].shape[1]
    scatter, cross = np.zeros((width, width)), np.zeros((width, outputs))
    count, input_sum, target_sum = 0, np.zeros(width), np.zeros(outputs)
    for inputs, targets in chain([first], batches):
        inputs = inputs - origin
        scatter += inputs.T @ inputs
        cross += inputs.T @ targets
        input_sum += inputs.sum(axis=0)
        target_sum += targets.sum(axis=0)
        count += len(inputs)
    scatter -= np.outer(input_sum, input_sum / count)
    cross -= np.outer(input_sum, target_sum / count)
    scatter[np.diag_indices(width)] += (
        tuning.ADAPTER_RIDGE * scatter.diagonal().mean() or 1
    )  # A dead layer has no scatter.
    weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(scatter), cross)
    return weights, target_sum / count - (origin + input_sum / count) @ weights


def gather_positions(point: InsertionPoint, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return (images, samples, channels) from a batch of activations and (images, samples) `positions`."""
    images = np.arange(len(values))[:, None]
    if point.has_tokens:
        return values.reshape(len(values), -1, point.channels)[images, positions]
    return values.reshape(len(values), point.channels, -1)[images, :, positions]


def gather_neighbourhoods(maps: np.ndarray, positions: np.ndarray, dilation: int) -> np.ndarray:
    """Return (images, samples, channels × 3 × 3): a zero-padded convolution's inputs at `positions`."""
    padded = np.pad(maps, [(0, 0), (0, 0), (dilation, dilation), (dilation, dilation)])
    span = 2 * dilation + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, (span, span), axis=(2, 3))[..., ::dilation, ::dilation]
    rows, columns = np.divmod(positions, maps.shape[3])
    return windows[np.arange(len(maps))[:, None], :, rows, columns].reshape(*positions.shape, -1)


def compute_principal_components(samples: np.ndarray, count: int) -> np.ndarray:
    """Return the top (count, channels) principal directions of (rows, channels) `samples`."""
    centred = samples - samples.mean(axis=0)
    width = samples.shape[1]
    return scipy.linalg.eigh(centred.T @ centred, subset_by_index=(max(0, width - count), width - 1))[1].T


def assign_bands(point: InsertionPoint) -> np.ndarray:
    """Return the band of each position. Each band has its own bias, as the mean activation depends on the height.

    In a map, a band is a row. Tokens are split in order, and up to `MAX_TOKEN_BANDS` tokens get one band each.
    """
    count = min(point.positions, MAX_TOKEN_BANDS) if point.has_tokens else point.shape[1]
    return np.arange(point.positions) * count // point.positions


def fit_adapter(point: InsertionPoint, bridge: np.ndarray, teacher: np.ndarray, positions: np.ndarray) -> Adapter:
    """Regress the residual between teacher and bridge activations on the bridge activations.

    Args:
        bridge: The activations at `point` for the small images, (images, *point.shape).
        teacher: Its values for the sharp images, at the sampled positions: (images, samples, channels).
        positions: The (images, samples) indices of those positions.
    """
    own, bands = gather_positions(point, bridge, positions), assign_bands(point)
    sample = own[:, ::8].reshape(-1, point.channels)
    basis = None if point.has_tokens else compute_principal_components(sample, tuning.ADAPTER_COMPONENTS)
    dilation = 1 if point.has_tokens else max(1, point.shape[1] // tuning.ADAPTER_DILATION_DIVISOR)
    # Indicators are scaled to about a channel's standard deviation, so that one ridge suits both.
    indicators = np.eye(bands[-1] + 1, dtype=np.float32) * np.sqrt(sample.var(axis=0).mean() * float(bands[-1] + 1))

    def iterate_batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start in range(0, len(bridge), BATCH_SIZE):
            part = slice(start, start + BATCH_SIZE)
            columns = [own[part], indicators[bands[positions[part]]]]
            if basis is not None:
                components = basis @ bridge[part].reshape(-1, point.channels, point.positions)
                columns.append(
                    gather_neighbourhoods(
                        components.reshape(-1, len(basis), *point.shape[1:]), positions[part], dilation
                    )
                )
            inputs = np.concatenate(columns, axis=2)
            yield inputs.reshape(-1, inputs.shape[2]), (teacher[part] - own[part]).reshape(-1, point.channels)

    weights, intercept = (array.astype(np.float32) for array in solve_ridge(iterate_batches()))
    of_own, of_bands, of_neighbours = np.split(weights, np.cumsum([point.channels, len(indicators)]))
    pointwise, bias = np.eye(point.channels, dtype=np.float32) + of_own, indicators @ of_bands + intercept
    rectify = bool(teacher.min() >= 0)
    if basis is None:
        return Adapter(point, pointwise, bias[bands].reshape(point.shape), None, None, dilation, rectify)
    spatial = of_neighbours.T.reshape(point.channels, -1, 3, 3)
    return Adapter(
        point, pointwise.T[..., None, None], bias.T[..., None], basis[..., None, None], spatial, dilation, rectify
    )
