"""Self-contained HTML pages. Everything that users supply is escaped, and every picture is embedded."""

import base64
import io
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader
from PIL import Image

THUMBNAIL_SIZE = 128


def encode_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def encode_thumbnail(image: np.ndarray) -> str:
    """Return a thumbnail of a (height, width, 3) RGB image as a data URI."""
    image_data, data = Image.fromarray(image), io.BytesIO()
    image_data.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image_data.save(data, "JPEG", quality=90, subsampling=0)
    return encode_data_url("image/jpeg", data.getvalue())


def render_page(template: str, **values: Any) -> bytes:
    pages = Environment(loader=PackageLoader("cmae_reid.pages"), autoescape=True, trim_blocks=True)
    return pages.get_template(template).render(values).encode(errors="replace")
