import pickle

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from cmae_reid import CMAE, Gallery, Matcher
from cmae_reid.errors import StorageError
from cmae_reid.serialization import container
from cmae_reid.serialization.atomic_write import check_output_path, stage_files, write_file
from cmae_reid.serialization.container import FORMAT_VERSION
from cmae_reid.stores.model_files import load_model_file, save_model_file


def test_container_round_trips_and_is_safetensors(tmp_path):
    arrays = [np.arange(3, dtype=np.uint8), np.arange(6.0).reshape(2, 3).T, np.empty((0, 4), np.float32), np.array(7)]
    save_model_file(tmp_path / "file", {"part": {"arrays": arrays, "text": "é"}})
    with load_model_file(tmp_path / "file").read_part("part") as part:
        assert part["text"] == "é"
    for number, array in enumerate(arrays):
        np.testing.assert_array_equal(part["arrays"][number], array, strict=True)
        np.testing.assert_array_equal(load_file(tmp_path / "file")[str(number)], array, strict=True)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("load", [CMAE.load, Gallery.load, Matcher.load])
def test_load_names_unusable_file(tmp_path, load, monkeypatch):
    save_model_file(tmp_path / "other", {"recipe": {"rows": np.ones(100)}})
    save_model_file(tmp_path / "hollow", {"model": {}, "gallery": {}})
    (tmp_path / "truncated").write_bytes((tmp_path / "other").read_bytes()[:-1])
    (tmp_path / "empty").touch()
    (tmp_path / "pickle").write_bytes(pickle.dumps(Trap(tmp_path / "sprung")))
    save_file({"weights": np.ones(3)}, tmp_path / "foreign")
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", FORMAT_VERSION + 1)
        save_model_file(tmp_path / "newer", {})
    causes = {"other": "holds no", "hollow": "damaged", "newer": "Upgrade", "missing": "No such file"}
    for name in (*causes, "truncated", "empty", "pickle", "foreign"):
        with pytest.raises(StorageError, match=f"{name}.*{causes.get(name, 'truncated or is not')}"):
            load(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


def test_save_keeps_permissions_of_replaced_file(tmp_path):
    (path := tmp_path / "file").touch(0o600)
    write_file(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_save_model_refuses_file_of_another_kind(tmp_path):
    (path := tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(StorageError, match="is not a model"):
        save_model_file(path, {"model": {}})
    assert path.read_text() == "notes"


def test_check_output_path_refuses_link_to_input(tmp_path):
    (source := tmp_path / "input").write_text("data")
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(StorageError, match="is an input"):
        check_output_path(tmp_path / "link", "text", lambda _: True, [None, "omz-0277", source])


def read_tree(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_text() for path in directory.rglob("*")}


def test_stage_files_merges_private_files(tmp_path):
    with stage_files(tmp_path / "output") as staged:
        (staged / "nested").mkdir()
        (staged / "nested" / "a").write_text("new")
    assert read_tree(tmp_path / "output") == {"nested": False, "nested/a": "new"}
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*")] == [0, 0, 0]


def test_stage_files_restores_directory_when_a_move_fails(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "c").mkdir()
    with pytest.raises(StorageError), stage_files(tmp_path) as staged:
        for name in "abc":
            (staged / name).write_text("new")
    assert read_tree(tmp_path) == {"a": "old", "c": False}


def test_stage_files_leaves_nothing_when_interrupted(tmp_path):
    with pytest.raises(KeyboardInterrupt), stage_files(tmp_path / "output") as staged:
        (staged / "a").write_text("new")
        raise KeyboardInterrupt
    assert read_tree(tmp_path) == {}
