"""Parameters that take either a path or the object that it would load."""

from contextlib import AbstractContextManager, nullcontext
from os import PathLike
from typing import TYPE_CHECKING

from cmae_reid.errors import InputError
from cmae_reid.model.matcher import Matcher
from cmae_reid.serialization.atomic_write import StrPath

if TYPE_CHECKING:
    from cmae_reid.gallery.gallery import Gallery


def load_matcher(model: StrPath | Matcher, device: str) -> Matcher:
    """Return `model` on `device`. With "auto", a `Matcher` stays on its current device."""
    if isinstance(model, Matcher):
        return model if device == "auto" else model.to_device(device)
    if not isinstance(model, str | PathLike):
        raise InputError(f"`model` must be a path or a Matcher, such as fit(...).matcher, not {type(model).__name__}.")
    return Matcher.load(model, device)


def open_gallery(gallery: StrPath | Gallery, name: str, dim: int | None = None) -> AbstractContextManager[Gallery]:
    """Return a context with the gallery in the parameter `name`. It closes only a gallery that it opened."""
    from cmae_reid.gallery.gallery import Gallery  # It imports faiss, which `link` does not need.

    if isinstance(gallery, Gallery):
        return nullcontext(gallery)
    if not isinstance(gallery, str | PathLike):
        raise InputError(
            f"`{name}` must be a path or a Gallery, such as index(...).gallery, not {type(gallery).__name__}."
        )
    return Gallery.open(gallery, dim)
