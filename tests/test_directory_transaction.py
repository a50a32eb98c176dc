"""`stage_files` when its process is killed, or shares the directory with another."""

import os
import shutil
import sys
from itertools import count
from pathlib import Path

import pytest

from cmae_reid.errors import StorageError
from cmae_reid.serialization.atomic_write import stage_files

OLD_FILES = {"a": "old", "camera/1/crop": "old", "z": "old"}
NEW_FILES = {"a": "new", "b": "new", "camera/2/crop": "new", "z": "new"}
COMMITTED_FILES = OLD_FILES | NEW_FILES


def write_files(directory, files):
    with stage_files(directory) as staged:
        for name, text in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_text(text)


def read_files(directory):
    return {name: (directory / name).read_text() for name in COMMITTED_FILES if (directory / name).exists()}


@pytest.fixture(scope="module")
def snapshot_requests():
    """A list of callbacks that run before every rename and deletion. Audit hooks cannot be removed."""
    callbacks = []

    def run_callback(event, _):
        if callbacks and event in ("os.rename", "os.remove"):
            callback = callbacks.pop()
            callback()
            callbacks.append(callback)

    sys.addaudithook(run_callback)
    return callbacks


def test_stage_files_is_atomic_and_recoverable_at_every_step(tmp_path, snapshot_requests):
    """A copy of the directory before a system call is the state that a kill at that call leaves."""
    write_files(directory := tmp_path / "output", OLD_FILES)
    numbers = count()
    snapshot_requests.append(lambda: shutil.copytree(directory, tmp_path / f"killed{next(numbers)}", symlinks=True))
    try:
        write_files(directory, NEW_FILES)
    finally:
        snapshot_requests.clear()

    outcomes = []
    for snapshot in tmp_path.glob("killed*"):
        visible = read_files(snapshot)
        write_files(snapshot, {})
        outcomes.append(recovered := read_files(snapshot))
        assert recovered in (OLD_FILES, COMMITTED_FILES)
        assert (visible["a"], visible.get("b"), visible["z"]) == (recovered["a"], recovered.get("b"), recovered["z"])
        entries = [path for path in snapshot.rglob("*") if path.name != "owner.lock"]
        assert not any(map(Path.is_symlink, entries))
        assert {str(path.relative_to(snapshot)) for path in entries if path.is_file()} == set(recovered)
    assert OLD_FILES in outcomes and COMMITTED_FILES in outcomes


def test_stage_files_keeps_staging_directory_of_running_writer(tmp_path):
    with stage_files(tmp_path) as staged:
        (staged / "a").write_text("outer")
        write_files(tmp_path, {"b": "inner"})
    assert read_files(tmp_path) == {"a": "outer", "b": "inner"}


@pytest.mark.parametrize("has_links", [True, False])
def test_stage_files_rolls_back_after_failed_rename(tmp_path, monkeypatch, has_links):
    def refuse_link(*_, **__):
        raise PermissionError

    def replace_unless_locked(source, target, replace=os.replace):
        if Path(target) == tmp_path / "z":
            raise PermissionError
        replace(source, target)

    if not has_links:
        monkeypatch.setattr(Path, "symlink_to", refuse_link)
    write_files(tmp_path, OLD_FILES)
    monkeypatch.setattr(os, "replace", replace_unless_locked)
    with pytest.raises(StorageError):
        write_files(tmp_path, NEW_FILES)
    assert read_files(tmp_path) == OLD_FILES
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "camera", "z"]
