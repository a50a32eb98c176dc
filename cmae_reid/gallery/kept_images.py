"""The images that enrolments keep, in a private directory beside the gallery's file. Erasure deletes them."""

import io
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from cmae_reid.errors import InputError
from cmae_reid.stores.entries import Entry, hash_bytes
from cmae_reid.stores.store import is_milvus

DIRECTORY_SUFFIX = ".kept-images"


def get_kept_image_path(gallery_location: str, data: bytes) -> Path:
    """Return where an upload with these bytes is kept. Nothing that a client names is part of the path."""
    if is_milvus(gallery_location):
        raise InputError("keep_image needs a gallery file, beside which the image is kept. This gallery is in Milvus.")
    gallery_path = Path(gallery_location).resolve()
    with Image.open(io.BytesIO(data)) as image:
        suffix = (image.format or "png").lower()
    return gallery_path.with_name(gallery_path.name + DIRECTORY_SUFFIX) / f"{hash_bytes(data)}.{suffix}"


def list_kept_images(entries: Iterable[Entry]) -> list[Path]:
    """Return the files that these entries keep. A key that a client chose has no stamp, and is never taken for one."""
    paths = (Path(entry.key) for entry in entries if entry.stamp and DIRECTORY_SUFFIX in entry.key)
    return [path for path in paths if path.parent.name.endswith(DIRECTORY_SUFFIX)]
