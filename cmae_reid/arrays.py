"""Validation of arrays and labels, the `Codes` type, and shared array operations."""

import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import permutations
from typing import Any

import numpy as np

from cmae_reid import tuning
from cmae_reid.errors import InputError

CACHE_CHUNK_SIZE = 1 << 19  # The number of values in a chunk that fits in the CPU cache.
UNLABELLED = -1
MAX_VALUE = 1e15  # Sums of squares of larger values can overflow float32.

Labels = Iterable[Hashable]
_MISSING = ("nan", "<NA>", "NaT", "None")  # The string forms of missing values in NumPy and pandas.
_PADDED, _PREFIXED = re.compile(r"(\d+)"), re.compile(r"\D*(\d+)(?:\.0)?")


class Codes(np.ndarray):
    """An array of codes with their `model_id`, so that a gallery can reject the codes of another model."""

    model_id: str | None
    matcher: Any
    """The `Matcher` that computed the codes, or None. `Gallery.add` stores it, to encode later probes."""

    def __array_finalize__(self, source: Any) -> None:
        self.model_id = getattr(source, "model_id", None)
        self.matcher = getattr(source, "matcher", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """Return the result of a ufunc as a plain array, because it no longer holds codes."""
        plain = array.view(np.ndarray)
        return plain[()] if return_scalar else plain


def iterate_chunks(count: int, width: int, values: int = 1 << 23) -> Iterator[slice]:
    """Yield slices over `count` rows of `width` values, each with about `values` values in all."""
    step = max(1, values // max(width, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def validate_array(values: Any, name: str) -> np.ndarray:
    """Convert a tensor or nested lists to a real-valued array. A NumPy array is not copied."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().float()
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Give an array of shape (rows, values).") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} must be an array of real numbers, but holds {array.dtype}.")
    return array


def validate_matrix(values: Any, name: str, width: int | None = None) -> np.ndarray:
    """Return `values` as a finite 2-D array, with `width` columns if that is given."""
    rows = validate_array(values, name)
    if rows.ndim != 2 or not rows.shape[1]:
        raise InputError(f"{name} must have shape (rows, values), but has shape {rows.shape}.")
    if width is not None and rows.shape[1] != width:
        raise InputError(f"{name} has {rows.shape[1]} values a row, but {width} are expected. Use the same features.")
    for part in iterate_chunks(len(rows), rows.shape[1], values=1 << 17):
        if not (float(rows[part].min()) > -MAX_VALUE and float(rows[part].max()) < MAX_VALUE):
            row = part.start + np.argmin((abs(rows[part].astype(float)) < MAX_VALUE).all(axis=1))
            raise InputError(f"Row {row} of {name} holds NaN, infinity or a value over {MAX_VALUE:g}. Fix or drop it.")
    return rows


def format_label(label: Any) -> str | None:
    """Return `label` as a string: 7, 7.0, "7" and b"7" all give "7". None and NaN give None."""
    if hasattr(label, "item"):
        label = label.item()
    if isinstance(label, bytes):
        return label.decode(errors="backslashreplace")
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return None if label is None or str(label) in _MISSING else str(label)


def _normalise_labels(labels: Labels, name: str) -> list[Hashable]:
    """Convert scalar `labels` to strings, so that labels of different types compare equal. Others are unchanged."""
    if isinstance(labels, str | bytes):
        raise InputError(f"{name} is the single value {labels!r}. Give a sequence with one value for each row.")
    try:
        # A tensor hashes by identity, so equal ids would count as different people.
        values = labels.tolist() if hasattr(labels, "tolist") else [_unwrap_scalar(label) for label in labels]
        plain = {value: format_label(value) if _is_scalar(value) else value for value in set(values)}
        return [plain[value] for value in values]
    except TypeError, ValueError, RuntimeError:
        raise InputError(f"{name} must be a sequence with one hashable value for each row.") from None


def _unwrap_scalar(label: Any) -> Any:
    return label.item() if hasattr(label, "item") else label


def _is_scalar(label: Any) -> bool:
    return isinstance(label, str | bytes | int | float | np.generic) or str(label) in _MISSING


def _check_number_spellings(sets: dict[str, list[Hashable]]) -> None:
    """Raise an `InputError` if one set has 7 where another has "007" or "p7", as those would never match."""
    texts = {name: {label for label in labels if isinstance(label, str)} for name, labels in sets.items()}
    for (name, own_labels), (other_name, other_labels) in permutations(texts.items(), 2):
        numbers = {label.lstrip("0"): label for label in own_labels - other_labels if label.isdecimal()}
        decorated = _PADDED if own_labels & other_labels else _PREFIXED
        for label in sorted(other_labels - own_labels) if numbers else ():
            if (match := decorated.fullmatch(label)) and (duplicate := numbers.get(match[1].lstrip("0"))):
                raise InputError(
                    f"{name} has {duplicate} where {other_name} has {label!r}. Write the labels of both alike."
                )


def encode_labels(**sets: tuple[Labels | None, int]) -> list[np.ndarray]:
    """Map the labels of all `sets` to shared integers, in order of first appearance. A set is (labels, row count).

    7 and "7" are one label. None and NaN become UNLABELLED.
    """
    plain: dict[str, list[Any]] = {}
    for name, (labels, count) in sets.items():
        plain[name] = [None] * count if labels is None else _normalise_labels(labels, name)
        if len(plain[name]) != count:
            raise InputError(f"{name} has {len(plain[name])} values for {count} rows. Give one for each row.")
    _check_number_spellings(plain)
    known = dict.fromkeys(label for labels in plain.values() for label in labels if label is not None)
    numbers = {None: UNLABELLED} | {label: number for number, label in enumerate(known)}
    return [np.array([numbers[label] for label in labels], np.int64) for labels in plain.values()]


def require_both(**pair: object) -> None:
    """Raise an `InputError` if exactly one of the two arguments is None."""
    if len({value is None for value in pair.values()}) > 1:
        raise InputError(f"Give both {' and '.join(pair)}, or neither.")


def enable_memory_reuse() -> None:
    """Raise glibc's dynamic mmap threshold, so that freed arrays of up to 30 MB are reused without page faults."""
    np.empty(30 << 20, np.uint8)


def count_pixels(image: np.ndarray) -> int:
    """Return the area of a (height, width, 3) image."""
    return image.shape[0] * image.shape[1]


def compute_sharp_area(areas: np.ndarray, input_size: Sequence[int]) -> float:
    """Return the pixel count of a sharp image among `areas`. Images are resized to `input_size`, which caps it."""
    return float(min(np.quantile(areas, tuning.SHARP_QUANTILE), math.prod(input_size))) if len(areas) else 0.0


def find_small_images(areas: Sequence[float] | np.ndarray, sharp_area: float) -> np.ndarray:
    """Return a mask of the `areas` that are far enough below `sharp_area` to gain from adapters."""
    return np.asarray(areas) * tuning.SMALL_AREA_RATIO <= sharp_area


def compute_bin_centres(parts: int) -> np.ndarray:
    """Return the centres of `parts` equal bins from 0 to 1."""
    return (np.arange(parts) + 0.5) / parts


def compute_centre_weights(positions: np.ndarray, sigma: float) -> np.ndarray:
    """Return Gaussian weights for `positions` from 0 to 1, which suppress the background at a crop's edges."""
    return np.exp(-0.5 * ((positions - 0.5) / sigma) ** 2)


def l2_normalise(rows: np.ndarray) -> np.ndarray:
    """Return the vectors along the last axis at unit length. Zero stays zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)


def sample_indices(count: int, maximum: int = tuning.COHORT_SIZE) -> np.ndarray:
    """Return a deterministic, sorted sample of at most `maximum` indices below `count`."""
    return np.sort(np.random.default_rng(0).permutation(count)[:maximum])


def compute_group_sums(values: np.ndarray, groups: np.ndarray, count: int | None = None) -> np.ndarray:
    """Return (count, ...): the sum of the (n, ...) `values` in each of the (n,) `groups`, which count from 0."""
    from scipy import sparse  # A search does not need SciPy.

    shape = groups.max() + 1 if count is None else count, len(groups)
    return sparse.csr_array((np.ones(len(groups), values.dtype), (groups, np.arange(len(groups)))), shape) @ values


def compute_group_means(rows: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return (groups, width): the mean of the (n, width) `rows` in each group. An empty group's is 0."""
    return compute_group_sums(rows, groups) / np.bincount(groups).clip(1).astype(rows.dtype)[:, None]


def find_components(count: int, pairs: np.ndarray) -> np.ndarray:
    """Return (count,) indices of the connected components of the graph with these (edges, 2) `pairs`."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    graph = sparse.coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), (count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)
