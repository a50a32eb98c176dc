"""Validation of output paths, atomic writes and file locks."""

import ctypes
import glob
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from cmae_reid.errors import StorageError
from cmae_reid.serialization.directory_transaction import begin_transaction, recover_transactions

StrPath = str | os.PathLike[str]


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Create the parent of `path`, and convert an `OSError` in the block to a `StorageError` that names `path`."""
    try:
        create_private_directories(path.parent)
        yield
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}. Nothing there was changed.") from None


def create_private_directories(directory: Path) -> None:
    """Create `directory` and its missing parents, accessible to their owner only."""
    for path in reversed([directory, *directory.parents]):
        if not path.is_dir():
            path.mkdir(0o700, exist_ok=True)


def check_writable(path: Path) -> None:
    """Raise a `StorageError` if `path` is a directory, or if its nearest existing parent is not writable."""
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir():
        raise StorageError(f"Cannot write {path}: it is a directory. Give a file name.")
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise StorageError(f"Cannot write {path}: {directory} is not a writable directory. Choose another directory.")


def check_output_path(
    path: StrPath, description: str, is_replaceable: Callable[[Path], bool], inputs: Iterable[StrPath | None] = ()
) -> None:
    """Raise a `StorageError` if `path` is not writable, is an input, or holds a file of another kind.

    Args:
        path: The file that is about to be written.
        description: The kind of file, for the error message, as in "a model".
        is_replaceable: Returns whether an existing, non-empty file is of that kind.
        inputs: The command's input paths. Links to the same file count as that file, and None is skipped.
    """
    path = Path(path)
    check_writable(path)
    if not path.exists():
        return
    for input_path in inputs:
        if input_path is not None and os.path.exists(input_path) and path.samefile(input_path):  # noqa: PTH110
            raise StorageError(f"{path} is an input, and the output would replace it. Choose another output path.")
    if not path.is_file() or (path.stat().st_size > 0 and not is_replaceable(path)):
        raise StorageError(f"{path} exists and is not {description}. Choose another output path, or delete that file.")


def is_generated_page(path: Path) -> bool:
    """Return whether the file has the head that every HTML page from this package has."""
    with path.open("rb") as file:
        start = file.read(4096)
    return start.startswith(b"<!doctype html>") and b'<link rel="icon" href="data:,">\n<style>\n  body { font:' in start


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield an empty private directory whose files move into `directory` after the block: all of them, or none.

    That holds if the process is killed too, and the next call deletes what such a process left. Concurrent writers of
    the same files must hold a `lock_file` until the block has exited.

    Subdirectories are merged. Directories that are created are accessible to their owner only, as are new files; a
    file that replaces another keeps the other's permissions.
    """
    with translate_write_errors(directory), ExitStack() as rollback:
        _create_private_directory(directory, rollback)
        recover_transactions(directory)
        with begin_transaction(directory) as transaction:
            yield transaction.new_directory
            recover_transactions(directory)
            transaction.commit()
        rollback.pop_all()


def _create_private_directory(directory: Path, rollback: ExitStack) -> None:
    if not directory.is_dir():
        directory.mkdir(0o700)
        rollback.callback(_delete_if_empty, directory)


def _delete_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file that is renamed to `path` after the block, so a crash leaves no partial file.

    A new file has mode 0o600. A replacement keeps the permissions of the previous file.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with translate_write_errors(path):
        try:
            partial.touch(0o600, exist_ok=False)
            yield partial
            replaces = path.exists()
            # A concurrent writer may delete `partial`. The result is then as if this write had finished first.
            with suppress(FileNotFoundError) if replaces else nullcontext():
                if replaces:
                    shutil.copymode(path, partial)
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def delete_partial_copies(path: Path) -> None:
    """Delete the temporary files of killed writers of `path`. They may hold entries that have since been erased."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}.partial"):
        with suppress(OSError):  # It is already deleted, or is open on Windows.
            partial.unlink()


@contextmanager
def lock_file(path: Path, timeout: float = -1) -> Iterator[None]:
    """Hold an exclusive lock on `path`, across threads and processes. It is released if the process exits."""
    from filelock import FileLock

    # The lock file is empty, and every user who may write `path` must be able to open it.
    lock = FileLock(path.with_name(f".{path.name}.lock"), mode=0o666, is_singleton=True)
    with translate_write_errors(path):
        lock.acquire(timeout, poll_interval=0.005)
    try:
        yield
    finally:
        lock.release()


def sync_directory_tree(directory: Path) -> None:
    """Flush every file below `directory` to disk.

    On a busy disk each fsync waits for a journal commit, so on Linux one syncfs replaces an fsync for each file.
    """
    if sys.platform != "linux":
        for path in filter(Path.is_file, directory.rglob("*")):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)


def write_file(path: StrPath, *chunks: bytes | memoryview) -> None:
    """Write the concatenated `chunks` to `path` atomically."""
    with replace_atomically(Path(path).resolve()) as partial, partial.open("wb") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())
