"""`info`: the contents and provenance of a model or a gallery."""

from typing import Any

from cmae_reid.gallery.gallery import Gallery
from cmae_reid.gallery.summary import summarise_entries, summarise_gallery
from cmae_reid.model.matcher import Matcher
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.stores.model_files import detect_file_kind, load_model_file


def describe_model(matcher: Matcher) -> dict[str, Any]:
    return {
        "id": matcher.encoders.model_id,
        "dim": matcher.dim,
        "takes": "images" if matcher.extractor else "features",
        "origin": matcher.origin,
    }


def info(location: StrPath) -> dict[str, Any]:
    """Return JSON values that describe a model or a gallery, and verify every checksum in its file."""
    if detect_file_kind(location) != "gallery":
        file = load_model_file(location)
        return {"kind": "model", "format": file.version, "model": describe_model(Matcher.from_file(file))}
    with Gallery.open(location) as gallery, gallery.lock_for_reading():
        gallery.verify_checksums()
        model = describe_model(gallery.read_matcher("cpu")) if gallery.has_model else {"id": gallery.model_id}
        return summarise_gallery(gallery) | summarise_entries(gallery) | {"model": model}
