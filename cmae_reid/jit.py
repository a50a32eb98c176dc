"""Compiling a function with numba, wherever the package is installed."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_function(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` with these options, free of the interpreter lock, and cached on disk where that can be done."""
    options = {"nogil": True} | options

    def decorate_function(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, **options)(function)
        except RuntimeError:  # Neither the package's directory nor the user's cache can be written.
            return njit(**options)(function)

    return decorate_function
