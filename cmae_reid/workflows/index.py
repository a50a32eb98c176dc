"""`index`: keeping a gallery in step with directories, manifests and files of features."""

import logging
from pathlib import Path

from cmae_reid.gallery.gallery import Gallery, check_recall
from cmae_reid.gallery.indexing import Indexer, IndexResult
from cmae_reid.gallery.maintenance import calibrate_if_needed, prune_missing_entries
from cmae_reid.model.matcher import Matcher
from cmae_reid.serialization.atomic_write import StrPath, check_writable
from cmae_reid.stores.model_files import detect_file_kind, is_milvus
from cmae_reid.workflows.upkeep import remove

__all__ = ["IndexResult", "index", "remove"]

log = logging.getLogger(__name__)


def index(
    model: StrPath,
    source: StrPath,
    out: StrPath,
    *,
    layout: str | None = None,
    recall: float | None = None,
    prune: bool = False,
    readmit: bool = False,
    scheduler: str | None = None,
    device: str = "auto",
) -> IndexResult:
    """Add what is new or changed in `source` to the gallery `out`, which also gets a copy of the model.

    An interrupted run carries on where it stopped. Each image that cannot be read is logged.

    Args:
        source: A directory, an image, a manifest, a file of features or of codes, or another gallery.
        layout: What the levels of a directory stand for, as in "{camera}/{track}".
        recall: Search approximately from now on, at this recall. 1 is exact.
        prune: Drop the entries whose images are gone: those below `source` if it is a directory, or else all.
        readmit: Take the images and people of `source` even if they were removed before.
        scheduler: The address of a Dask cluster to encode on.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """
    check_recall(recall)
    matcher = Matcher.load(model, device)
    matcher.log_device()
    if not is_milvus(out):
        check_writable(Path(out))
    with Gallery.open(out, matcher.dim) as gallery:
        gallery.check_model(matcher)
        indexer = Indexer(gallery, matcher, readmit, scheduler)
        if detect_file_kind(source) == "gallery":
            with Gallery.open(source) as old:
                indexer.add_gallery(old)
                recall = recall or old.recall
        else:
            indexer.add_path(Path(source), layout)
        result = indexer.result
        if prune:
            result.pruned = prune_missing_entries(gallery, Path(source) if Path(source).is_dir() else None)
        gallery.delete_erased_images()
        result.entries = len(gallery)
        if result.entries:
            if not gallery.has_model:
                gallery.attach(matcher)
            calibrate_if_needed(gallery, recall, matcher)
    if result.kept_out:
        log.warning(f"{result.kept_out:,} were kept out, as they were removed before. --readmit takes them back.")
    if indexer.copy_count:
        log.warning(
            f"{indexer.copy_count:,} are copies of other entries. If those are deleted, --prune will drop them."
        )
    return result
