"""Replacement of several files of a directory in one atomic step.

A rename replaces one file only, so a commit goes through symbolic links into a staging directory:

1. Copy the existing targets to `old`, point the link `current` at `old`, and list the targets in a journal.
2. Replace each target with a link to `current`/PATH. Readers still get the old contents.
3. Point `current` at `new`. This single rename changes every target.
4. Rename each file of `current` over its link.

After a kill, step 4 alone rolls the transaction back or completes it, depending on `current`.
"""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger(__name__)

_STAGING_PREFIX, _LOCK_NAME = ".staging-", "owner.lock"


@dataclass(frozen=True)
class Transaction:
    """A staging directory, whose parent is the directory that it changes."""

    staging_directory: Path

    @property
    def new_directory(self) -> Path:
        return self.staging_directory / "new"

    @property
    def _old_directory(self) -> Path:
        return self.staging_directory / "old"

    @property
    def _current_link(self) -> Path:
        return self.staging_directory / "current"

    @property
    def _journal_path(self) -> Path:
        return self.staging_directory / "journal.json"

    def commit(self) -> None:
        """Make the contents of `new_directory` visible at their targets. `finish` must follow."""
        paths = list(self._list_paths(Path()))
        for path in paths:
            self._prepare_replacement(path)
        try:
            self._current_link.symlink_to(self._old_directory.name, target_is_directory=True)
        except OSError:  # FAT, many SMB shares and unprivileged Windows accounts have no symbolic links.
            self._rename_targets(paths)
            return
        temporary_path = self.staging_directory / "temporary"
        temporary_path.write_text(json.dumps(list(map(str, paths))))
        temporary_path.replace(self._journal_path)
        for path in paths:
            temporary_path.symlink_to(self._get_link_text(path), (self.new_directory / path).is_dir())
            temporary_path.replace(self._get_target(path))
        temporary_path.symlink_to(self.new_directory.name, target_is_directory=True)
        temporary_path.replace(self._current_link)

    def finish(self) -> None:
        """Replace the links with the current version of their files. It may be interrupted and repeated."""
        if not self._journal_path.exists():
            return
        for path in map(Path, json.loads(self._journal_path.read_text())):
            source, target = self._current_link / path, self._get_target(path)
            if target.is_symlink() and target.readlink() == self._get_link_text(path):
                if source.is_file():
                    source.replace(target)
                else:
                    target.unlink()
            if source.is_dir() and not target.exists():  # A directory cannot be renamed over a link.
                source.rename(target)
        self._journal_path.unlink()

    def _get_target(self, path: Path) -> Path:
        return self.staging_directory.parent / path

    def _get_link_text(self, path: Path) -> Path:
        """Return a relative path, so that the link survives a move of the whole directory."""
        link_directory = self._get_target(path).parent.resolve()
        return Path(os.path.relpath(self.staging_directory.resolve() / self._current_link.name / path, link_directory))

    def _list_paths(self, parent: Path) -> Iterator[Path]:
        """Yield the relative paths of the staged files, and of the staged directories that have no target yet."""
        for source in sorted((self.new_directory / parent).iterdir()):
            path = parent / source.name
            target = self._get_target(path)
            if target.exists() and target.is_dir() != source.is_dir():
                raise FileExistsError(f"{target} is {'a' if target.is_dir() else 'not a'} directory")
            yield from self._list_paths(path) if target.is_dir() else [path]

    def _prepare_replacement(self, path: Path) -> None:
        source, target, backup = self.new_directory / path, self._get_target(path), self._old_directory / path
        for entry in [source, *source.rglob("*")]:
            entry.chmod(0o700 if entry.is_dir() else 0o600)
        if target.is_file():
            shutil.copymode(target, source)
            backup.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(target, backup)

    def _rename_targets(self, paths: list[Path]) -> None:
        """Replace the targets one by one, which is undone after an exception but not after a kill."""
        with ExitStack() as rollback:
            for path in paths:
                source, target, backup = self.new_directory / path, self._get_target(path), self._old_directory / path
                source.replace(target)
                if backup.exists():
                    rollback.callback(backup.replace, target)
                else:
                    rollback.callback(target.replace, source)
            rollback.pop_all()


@contextmanager
def _own_transaction(staging_directory: Path, timeout: float) -> Iterator[Transaction]:
    """Hold the lock that marks the transaction as live. Afterwards, finish it and delete `staging_directory`."""
    from filelock import FileLock

    transaction = Transaction(staging_directory)
    with ExitStack() as cleanup, FileLock(staging_directory / _LOCK_NAME, timeout):
        try:
            yield transaction
        finally:
            transaction.finish()  # If this raises, the links still need the staging directory.
            cleanup.callback(shutil.rmtree, staging_directory, ignore_errors=True)


@contextmanager
def begin_transaction(directory: Path) -> Iterator[Transaction]:
    """Yield a transaction on `directory`. Without a call of `commit`, the directory is unchanged."""
    with _own_transaction(Path(tempfile.mkdtemp(prefix=_STAGING_PREFIX, dir=directory)), -1) as transaction:
        transaction.new_directory.mkdir()
        yield transaction


def recover_transactions(directory: Path) -> None:
    """Finish and delete the transactions of killed processes, whose files may show people who are now erased."""
    for staging_directory in directory.glob(f"{_STAGING_PREFIX}{'?' * 8}/"):
        try:
            with suppress(TimeoutError, FileNotFoundError):  # Its process is running, or has just deleted it.
                # An owner writes nothing until it holds the lock, so an empty directory may be a live one.
                if any(path.name != _LOCK_NAME for path in staging_directory.iterdir()):
                    with _own_transaction(staging_directory, timeout=0):
                        log.info(f"Deleting {staging_directory}, which an interrupted command left.")
        except PermissionError:
            log.warning(
                f"{staging_directory} belongs to another user. If their command has ended, they must delete it."
            )
