"""Encodes a source in batches, and skips unreadable images."""

from collections.abc import Iterator

import numpy as np

from cmae_reid.arrays import iterate_chunks, sample_indices
from cmae_reid.data.samples import ImageBatch, Source, iterate_image_batches
from cmae_reid.errors import InputError
from cmae_reid.model.matcher import Domain, Matcher


def holds_codes(matcher: Matcher, source: Source, is_gallery: bool) -> bool:
    """Return whether `source.features` holds codes, such as the output of an exported graph, and not features.

    Raises:
        InputError: If they have the width of codes, but neither their `model_id` nor their values show that they are.
    """
    if source.model_id not in (None, matcher.encoders.model_id):
        raise InputError(f"These codes are from model {source.model_id}, not {matcher.encoders.model_id}.")
    if source.features is None or source.features.shape[1] != matcher.dim:
        return False
    if source.model_id or matcher.extractor is None:
        return bool(source.model_id)
    sample = source.features[sample_indices(len(source))].astype(np.float32)
    if not matcher.encoders.verify_codes(sample, is_gallery):
        raise InputError(
            f"This model takes images, and nothing shows that these rows are its codes. If they are, save them in a "
            f".npz file with model_id={matcher.encoders.model_id!r} beside features."
        )
    return True


def encode_source(
    matcher: Matcher, source: Source, domain: Domain, rows: list[int] | None = None, scheduler: str | None = None
) -> Iterator[ImageBatch]:
    """Yield batches of codes for these `rows` of `source`, or for all of them."""
    has_codes = holds_codes(matcher, source, domain == "gallery")
    if not has_codes:
        matcher.require_input(images=source.features is None)
    rows = list(range(len(source))) if rows is None else rows
    if source.features is None:
        items = [(row, source.samples[row]) for row in rows]
        encode_batch = matcher.create_batch_encoder(domain)
        yield from iterate_image_batches(encode_batch, items, "Encoding images", scheduler, skip_unreadable=True)
        return
    for part in iterate_chunks(len(rows), source.features.shape[1]):
        features, camids = source.features[rows[part]], [source.samples[row].camid for row in rows[part]]
        codes = features.astype(np.float32) if has_codes else matcher.encode_rows(features, domain, camids=camids)
        yield ImageBatch(rows[part], codes, [])
