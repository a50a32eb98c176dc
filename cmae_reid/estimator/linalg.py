"""Second moments and eigenproblems. SciPy is mostly avoided: its second BLAS competes for cores, and holds the GIL."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg
from sklearn.utils.extmath import randomized_range_finder

from cmae_reid.arrays import iterate_chunks
from cmae_reid.errors import InputError

MAX_DOUBLE_PRECISION = 2048  # A larger problem is most of a fit's time. Once whitened, it needs only single precision.


def _decompose_symmetric(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        return np.linalg.eigh(matrix)
    except np.linalg.LinAlgError:  # The fast driver can fail to converge when hundreds of eigenvalues coincide.
        return linalg.eigh(matrix, driver="ev")


def _invert_lower_triangular(matrix: np.ndarray) -> np.ndarray:
    """Invert by recursive 2 × 2 blocks, which is several times faster than a general inverse."""
    if (half := len(matrix) // 2) < 32:
        return np.linalg.inv(matrix)
    inverse = np.zeros_like(matrix)
    top = inverse[:half, :half] = _invert_lower_triangular(matrix[:half, :half])
    bottom = inverse[half:, half:] = _invert_lower_triangular(matrix[half:, half:])
    inverse[half:, :half] = -bottom @ matrix[half:, :half] @ top
    return inverse


def solve_generalised_eigenproblem(gain: np.ndarray, loss: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues μ, ascending, and eigenvectors w of gain w = μ loss w, with w' loss w = 1."""
    try:
        whiten = _invert_lower_triangular(np.linalg.cholesky(loss))
    except np.linalg.LinAlgError:
        raise InputError("The noise is too small for these rows, so the loss is singular. Raise noise.") from None
    whitened = whiten @ gain @ whiten.T
    if len(whitened) > MAX_DOUBLE_PRECISION:
        ratios, vectors = linalg.eigh(whitened.astype(np.float32), driver="evd")  # NumPy's works in double only.
    else:
        ratios, vectors = _decompose_symmetric(whitened)
    return ratios, whiten.T @ vectors


def compute_top_eigenpairs(moment: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvalues and eigenvectors, largest first, without those lost in single-precision rounding."""
    values, vectors = _decompose_symmetric(moment)
    if not values[-1] > 0:
        raise InputError("The training rows are all alike, so there is nothing to learn. Check the features.")
    kept = np.flatnonzero(values > 1e-6 * values[-1])[::-1]
    return values[kept], vectors[:, kept]


def factorise_gram(gram: np.ndarray, maximum: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the coordinates of rows X, whose Gram matrix is `gram`, in an orthonormal basis X'M, and M.

    The basis has at most `maximum` directions. For independent rows, a Cholesky factor gives it several times faster
    than eigenvectors. If most directions are dropped, a randomised sketch approximates the top ones.
    """
    if len(gram) <= maximum and (lower := _try_cholesky(gram)) is not None:
        return lower, _invert_lower_triangular(lower).T
    if len(gram) > 3 * maximum:
        sketch = randomized_range_finder(gram, size=3 * maximum // 2, n_iter=1, random_state=0)
        products = gram @ sketch
        values, vectors = compute_top_eigenpairs(sketch.T @ products)
        whiten = vectors[:, :maximum] / np.sqrt(values[:maximum])
        return products @ whiten, sketch @ whiten
    values, vectors = compute_top_eigenpairs(gram)
    lengths, vectors = np.sqrt(values[:maximum]), vectors[:, :maximum]
    return vectors * lengths, vectors / lengths


def _try_cholesky(gram: np.ndarray) -> np.ndarray | None:
    """Return the lower Cholesky factor, or None if the rows are linearly dependent to within rounding."""
    try:
        lower = np.linalg.cholesky(gram)
    except np.linalg.LinAlgError:
        return None
    return lower if lower.diagonal().min() ** 2 > 1e-4 * gram.diagonal().max() else None


def compute_bottom_eigenvectors(matrix: np.ndarray, count: int) -> np.ndarray:
    """Return the orthonormal M of `count` columns that minimises tr M'AM, where A is `matrix`."""
    return _decompose_symmetric(matrix)[1][:, :count]


@dataclass(frozen=True)
class LazyRows:
    """Rows that are transformed as they are read, so that a large set is never copied."""

    source: Rows
    transform: Callable[[np.ndarray], np.ndarray]
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.source), self.width

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        return self.transform(self.source[index])


Rows = np.ndarray | LazyRows


def select_rows(rows: Rows, selected: np.ndarray) -> LazyRows:
    """Return the `selected` rows, by mask or index, without copying them."""
    return LazyRows(np.arange(len(rows))[selected], rows.__getitem__, rows.shape[1])


def materialise_rows(rows: Rows) -> np.ndarray:
    """Return the rows as one array. Lazy rows are read in chunks, since their source may be far wider."""
    if isinstance(rows, np.ndarray):
        return rows
    parts = iterate_chunks(len(rows), 1, values=1024)
    return np.concatenate([rows[:0], *(rows[part] for part in parts)])


def compute_second_moment(rows: Rows, weights: np.ndarray | None = None) -> np.ndarray:
    """Return Σ w x'x over `rows`, for non-negative `weights`."""
    total = np.zeros((rows.shape[1], rows.shape[1]))
    for part in iterate_chunks(*rows.shape):
        chunk = rows[part]
        if weights is not None:
            chunk = chunk * np.sqrt(weights[part, None]).astype(chunk.dtype)
        total += chunk.T @ chunk
    return total


def compute_cross_moment(left: Rows, right: Rows) -> np.ndarray:
    """Return Σ x'y over the rows x of `left` and y of `right` with the same index."""
    total = np.zeros((left.shape[1], right.shape[1]))
    for part in iterate_chunks(*left.shape):
        total += left[part].T @ right[part]
    return total


@dataclass(frozen=True)
class Scatter:
    """Weighted sums over pairs of a gallery row h and a low row y: Σ h'h, Σ y'y, Σ h'y and the total weight."""

    high: np.ndarray
    low: np.ndarray
    cross: np.ndarray
    weight: float

    def compute_stacked_mean(self) -> np.ndarray:
        """Return the mean of [h, −y]'[h, −y]: the squared distance between codes, as a form in both encoders."""
        return np.block([[self.high, -self.cross], [-self.cross.T, self.low]]) / (self.weight or 1)

    def compute_difference_mean(self) -> np.ndarray:
        """Return the mean of (h − y)'(h − y): the squared distance as a form in one shared encoder."""
        return (self.high + self.low - self.cross - self.cross.T) / (self.weight or 1)

    def project_onto(self, basis: np.ndarray) -> Scatter:
        high, low, cross = (basis.T @ moment @ basis for moment in (self.high, self.low, self.cross))
        return Scatter(high, low, cross, self.weight)
