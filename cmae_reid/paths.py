"""The cache directory, and the resolution of paths to pretrained files."""

import os
from pathlib import Path
from urllib.parse import unquote

from platformdirs import user_cache_path

from cmae_reid.errors import InputError

HUB_PREFIX = "hf://"


def get_cache_directory() -> Path:
    """Return the cache directory. Its contents can be deleted whenever no command is running."""
    return Path(os.environ.get("CMAE_REID_CACHE") or user_cache_path("cmae_reid"))


def resolve_file(source: str | Path, description: str) -> Path:
    """Return the local path of `source`: a path, or hf://OWNER/REPOSITORY[@REVISION]/FILE, which is downloaded once."""
    if not str(source).startswith(HUB_PREFIX):
        if not (path := Path(source).expanduser()).is_file():
            raise InputError(f"The {description} {source} does not exist. Check the path.")
        return path
    from huggingface_hub import hf_hub_download

    parts = str(source).removeprefix(HUB_PREFIX).split("/")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    try:
        return Path(hf_hub_download(repository, "/".join(parts[2:]), revision=unquote(revision) or None))
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        cause = type(error).__name__
        raise InputError(
            f"Cannot download the {description} {source} ({cause}). Give the path of a local copy."
        ) from None
