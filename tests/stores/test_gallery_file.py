"""What only a gallery in a file promises: checksums, erasure from the disk, small changes and old formats."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cmae_reid import CMAE, CMAEError, Gallery, Matcher
from cmae_reid.errors import StorageError
from cmae_reid.serialization.container import FORMAT_VERSION
from cmae_reid.stores import table as column
from cmae_reid.stores.block_file import BlockFile
from cmae_reid.stores.model_files import load_model_file
from cmae_reid.stores.table import Table
from cmae_reid.workflows.index import remove
from cmae_reid.workflows.info import info

RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def fitted(draw_rows):
    return CMAE(noise=0.1, dim=6).fit(*draw_rows())


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Large enough for a compressed scan, with a camera that has a look of its own."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("large") / "gallery"
    codes, camids = rng.normal(size=(30_000, 16)).astype(np.float32), rng.integers(4, size=30_000)
    codes[camids == 3, 0] += 5
    gallery = Gallery(16, recall=0.9)
    gallery.add(codes, map(str, range(len(codes))), np.arange(len(codes)) // 5, camids)
    gallery.calibrate(rng.normal(size=(300, 16)))
    gallery.save(path)
    return path, codes, camids


def corrupt_file(data, rng):
    """A flipped bit, or a zeroed block of 512 or 4,096 bytes."""
    damaged, size = bytearray(data), rng.choice([0, 0, 512, 4096])
    # Much of what can go wrong is in the first pages.
    index = rng.integers(min(len(data), rng.choice([200, 16_384, len(data), len(data)])))
    if size:
        start = index // size * size
        damaged[start : start + size] = bytes(len(damaged[start : start + size]))
    else:
        damaged[index] ^= 1 << rng.integers(8)
    return damaged


def test_threshold_calibration_does_not_fill_caches(large, tmp_path, monkeypatch):
    monkeypatch.setattr(column, "LIMITED_CACHE_BYTES", column.BLOCK_BYTES)
    monkeypatch.setattr("cmae_reid.gallery.thresholds.SEARCH_COUNT", 64)
    in_memory = Gallery.load(large[0])
    in_memory.save_threshold_calibration()
    with Gallery.open(shutil.copy(large[0], tmp_path)) as gallery:
        gallery.save_threshold_calibration()
        assert gallery.store.settings["crop_scores"] == in_memory.store.settings["crop_scores"]
        codes = gallery.store._table["codes"]
        assert codes._cached_block_count == gallery.store._table["text"]._cached_block_count == 1
        gallery.search(large[1][:100])
        assert len(codes._cached_rows) == len(codes)


@pytest.mark.parametrize("cache_blocks", [2, 1000])
@pytest.mark.slow
def test_column_equals_array_under_random_changes(tmp_path, monkeypatch, cache_blocks):
    monkeypatch.setattr(column, "BLOCK_BYTES", 64)
    monkeypatch.setattr(column, "CACHE_BYTES", 64 * cache_blocks)
    rng, expected, tables = np.random.default_rng(0), np.empty((0, 2), int), [Table({}) for _ in range(3)]
    tables[0].declare_column("rows", "<i8", 2)
    with BlockFile.create_file(tmp_path / "file") as file:
        tables[0].flush_columns(file, everything=True)
    with closing(BlockFile(tmp_path / "file")) as file, file.begin_transaction("write"):
        for step in range(400):
            if step % 20 == 0:
                tables[0] = Table({})
            table = tables[rng.integers(3)]
            table.reload_from_file(file)
            rows = table["rows"]
            for _ in range(rng.integers(3)):
                if rng.random() < 0.55:
                    rows.append_rows(new := rng.integers(1 << 40, size=(rng.integers(12), 2)))
                    expected = np.concatenate([expected, new])
                else:
                    rows.delete_rows(removed := np.sort(rng.permutation(len(expected))[: rng.integers(12)]))
                    kept = len(expected) - len(removed)
                    expected[removed[removed < kept]] = np.delete(expected, removed, 0)[kept - np.sum(removed < kept) :]
                    expected = expected[:kept]
                subset = rng.permutation(len(expected))[:3]
                start, stop = np.sort(rng.integers(len(expected) + 1, size=2)).tolist()
                np.testing.assert_array_equal(rows.take_rows(subset), expected[subset])
                np.testing.assert_array_equal(rows.read_range(start, stop), expected[start:stop])
            table.flush_columns(file)
        np.testing.assert_array_equal(rows.read_all_rows(), expected)


@pytest.mark.slow
def test_gallery_file_corruption_is_error_or_harmless(large, tmp_path):
    rng, data = np.random.default_rng(0), large[0].read_bytes()
    probes, outcomes = rng.normal(size=(20, 16)), []

    def collect_results(path):
        with Gallery.open(path) as gallery:
            found = gallery.search(probes), gallery.search(probes, by_person=True, camid=1)
            return len(gallery), "7" in gallery, [(hits.keys.tolist(), hits.distances.tolist()) for hits in found]

    expected = collect_results(large[0])
    for _ in range(60):
        (tmp_path / "damaged").write_bytes(corrupt_file(data, rng))
        try:
            outcomes.append("same" if collect_results(tmp_path / "damaged") == expected else "different")
        except StorageError:
            outcomes.append("error")
    assert set(outcomes) == {"same", "error"}


def test_info_detects_corruption_in_unread_blocks(large, tmp_path):
    data = large[0].read_bytes()
    (tmp_path / "damaged").write_bytes(data.replace(large[1][12_345].tobytes()[:16], bytes(16)))
    with pytest.raises(StorageError, match="block of its codes has the wrong checksum"):
        info(tmp_path / "damaged")


def test_model_file_corruption_is_error(fitted, tmp_path):
    fitted.save(path := tmp_path / "model")
    rng, data = np.random.default_rng(0), path.read_bytes()
    older = [data.replace(b'format": "3"', b'format": "2"'), data.replace(b'"checksum"', b'"chdcksum"'), data + b"\0"]
    for damaged in older + [corrupt_file(data, rng) for _ in range(300)]:
        path.write_bytes(damaged)
        if damaged != data:
            with pytest.raises(StorageError):
                CMAE.load(path)


def test_filtered_approximate_search_keeps_recall(large):
    path, codes, camids = large
    gallery, probes = Gallery.load(path), np.random.default_rng(1).normal(size=(150, 16))
    distances, recalls = cdist(probes, codes), []
    for camid, k in ((None, 10), (None, 50), (0, 10), (3, 10)):
        truth = np.where((camid is None) | (camids == camid), distances, np.inf).argpartition(k, axis=1)[:, :k]
        found = gallery.search(probes, k, camid=camid).keys.astype(int)
        recalls.append(np.mean([np.isin(*pair) for pair in zip(truth, found, strict=True)]))
    assert min(recalls) >= 0.9
    assert max(recalls[:3]) < 1


def test_approximate_reader_sees_other_writer(large, tmp_path):
    path, codes = shutil.copy(large[0], tmp_path / "gallery"), large[1]
    reader, writer = Gallery.open(path), Gallery.open(path)
    assert reader.search(codes[[3, -1]], 1).keys.tolist() == [["3"], ["29999"]]
    writer.remove(["3"])
    writer.add(-codes[:2], ["a", "b"])
    found = reader.search(np.array([codes[3], codes[-1], -codes[0], -codes[1]]), 10).keys
    assert reader.effort.lists
    assert "3" not in found
    assert found[1:, 0].tolist() == ["29999", "a", "b"]
    assert all(len(set(keys)) == 10 for keys in found)


def test_gallery_file_small_change_writes_few_blocks(large, tmp_path, monkeypatch):
    path, write, written = shutil.copy(large[0], tmp_path / "gallery"), BlockFile.write_block, []
    monkeypatch.setattr(BlockFile, "write_block", lambda *provided: written.append(provided[1]) or write(*provided))
    inode = path.stat().st_ino
    Gallery.open(path).add(np.ones(16), "new")
    loaded = Gallery.load(path)
    loaded.remove(["5"])
    loaded.save(path)
    assert written.count("codes") <= 5  # Of thirty blocks.
    assert path.stat().st_ino == inode
    assert ["new" in Gallery.load(path), "5" in Gallery.load(path)] == [True, False]


def test_gallery_file_keeps_nothing_of_erased_entry(tmp_path):
    rng, gallery = np.random.default_rng(0), Gallery.open(tmp_path / "gallery", 4)
    codes, names = rng.random((2400, 4), np.float32), [f"<name {n:04}>" for n in range(2400)]
    present = set()
    for start in range(0, 2400, 300):
        part = slice(start, start + 300)
        gallery.add(codes[part], names[part], [name.upper() for name in names[part]])
        present.update(range(start, start + 300))
        removed = rng.choice(sorted(present), rng.integers(1, 300), replace=False).tolist()
        gallery.remove(pids=[names[n].upper() for n in removed])
        present.difference_update(removed)
    saved = b"".join(file.read_bytes() for file in tmp_path.iterdir()).lower()
    found = {n for n in range(2400) if names[n].encode() in saved or codes[n].tobytes().lower() in saved}
    assert found == present


@pytest.mark.parametrize("version", [1, 2])
def test_gallery_file_is_migrated_only_by_first_change(version, tmp_path, monkeypatch):
    path = Path(shutil.copy(RELEASED / f"format-{version}.gallery", tmp_path / "old"))
    original, reader = path.read_bytes(), Gallery.open(path)
    codes = load_model_file(path).parts["gallery"]["vectors"]["rows"]
    entries, before = reader.entries(), reader.search(codes, len(codes))
    assert info(path)["format"] == version

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space"):
        patch.setattr(BlockFile, "write_head", raise_disk_full)
        reader.remove([entries[0].key])
    assert (path.read_bytes(), len(reader)) == (original, len(entries))

    assert remove(path, [entries[0].key]) == 1
    assert (info(path)["format"], reader.entries()) == (5, entries[1:])
    after = reader.search(codes, len(codes))
    assert after.distances.ravel().tolist() == before.distances[before.keys != entries[0].key].tolist()
    assert Matcher.load(path).encoders.model_id == reader.model_id


def test_gallery_file_and_model_never_replace_each_other(fitted, tmp_path):
    fitted.save(model := tmp_path / "model")
    Gallery(3).save(gallery := tmp_path / "gallery")
    old = Path(shutil.copy(RELEASED / "format-2.gallery", tmp_path / "old"))
    with closing(sqlite3.connect(foreign := tmp_path / "foreign")) as database:
        database.execute("CREATE TABLE blocks (name)")
    before = [path.read_bytes() for path in (model, gallery, old, foreign)]
    for saver in (fitted, Matcher.load(model)):
        for path in (gallery, old):
            with pytest.raises(CMAEError, match="is a gallery"):
                saver.save(path)
    for path, message in ((model, "is a model"), (foreign, "another program's")):
        with pytest.raises(CMAEError, match=message):
            Gallery(3).save(path)
    assert before == [path.read_bytes() for path in (model, gallery, old, foreign)]
    assert {path.stat().st_mode & 0o777 for path in (model, gallery)} == {0o600}


def test_save_deletes_partial_files_of_killed_save(fitted, tmp_path):
    (tmp_path / ".model.0a1b2c3d.partial").write_bytes(b"half of a model")
    fitted.save(tmp_path / "model")
    assert not list(tmp_path.glob("*.partial"))


def test_second_save_keeps_changes_of_other_writer(tmp_path):
    local_result, path = Gallery(2), tmp_path / "gallery"
    local_result.save(path)
    local_result.add(np.ones(2), "mine")
    local_result.save(path)
    Gallery.open(path).add(np.zeros(2), "theirs")
    with pytest.raises(CMAEError, match="has changed"):
        local_result.save(path)
    local_result.save(tmp_path / "elsewhere")
    assert [len(Gallery.load(tmp_path / name)) for name in ("gallery", "elsewhere")] == [2, 1]


def test_loaded_gallery_writes_only_on_save(tmp_path):
    Gallery.open(path := tmp_path / "gallery", 2).add(np.eye(2), ["a", "b"])
    loaded = Gallery.load(path)
    loaded.remove(["a"])
    Gallery.open(path).remove(["b"])
    assert [gallery.search(np.ones(2)).keys.tolist() for gallery in (loaded, Gallery.load(path))] == [[["b"]], [["a"]]]


def test_gallery_file_of_later_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("cmae_reid.stores.block_file.FORMAT_VERSION", FORMAT_VERSION + 1)
        Gallery(2).save(tmp_path / "newer")
    with pytest.raises(StorageError, match="Upgrade"):
        Gallery.load(tmp_path / "newer")


def test_failed_change_rolls_back_file_and_object(tmp_path):
    gallery = Gallery.open(path := tmp_path / "gallery", 2)
    gallery.add(np.eye(2), ["a", "b"])
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), gallery.store.lock_for_writing():
        gallery.remove(["a"])
        raise KeyboardInterrupt
    assert gallery.remove([]) == 0
    assert ("a" in gallery, path.read_bytes()) == (True, before)


def test_inverted_list_grows_through_every_length(large):
    """faiss's own way to extend a list writes out of bounds at a multiple of 256 codes."""
    gallery, code = Gallery.load(large[0]), large[1][0]
    for number in range(260):
        gallery.add(code + 1e-4 * (number + 1), f"copy {number}")
    assert gallery.effort.lists
    assert all(key == "0" or key.startswith("copy") for key in gallery.search(code).keys[0])
