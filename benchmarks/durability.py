"""Killed writers and damaged files: python benchmarks/durability.py [PART...]"""

import itertools
import multiprocessing
import time
from collections import Counter
from pathlib import Path

import numpy as np
from common import SCRATCH, SEEDS, main, print_header, print_row

from cmae_reid import CMAE, Gallery, Matcher
from cmae_reid.errors import StorageError

TRIALS = 1000
DIM, BASE, BATCH = 16, 21_000, 20
fork = multiprocessing.get_context("fork")


def create_base_gallery(path: Path) -> np.ndarray:
    """One with a model and an index. Returns probes for it."""
    rng = np.random.default_rng(SEEDS[0])
    rows = rng.normal(size=(BASE, 24))
    CMAE(noise=0.1, dim=DIM).fit(rows[:500], rows[:500] / 2).save(SCRATCH / "model")
    matcher, gallery, numbers = Matcher.load(SCRATCH / "model"), Gallery(DIM, recall=0.95), np.arange(BASE)
    gallery.add(matcher.encode_gallery(rows), map(str, numbers), numbers // 5, numbers % 4, times=numbers)
    probes = np.asarray(matcher.encode_probe(rows[:300] / 2))
    gallery.calibrate(probes)
    gallery.save(path)
    return probes[:20]


def create_batch(number: int) -> tuple[np.ndarray, list[str]]:
    codes = np.random.default_rng(number).normal(size=(BATCH, DIM)).astype(np.float32)
    return codes, [f"batch {number}/{index}" for index in range(BATCH)]


def find_newest_batch(gallery: Gallery) -> int:
    """Each write swaps one batch for the next. So a sound gallery has one batch, whole and with its own codes."""
    with gallery.store.lock_for_reading():
        entries = gallery.store.find_entries("pid", ["visitor"])
        number = int(entries[0].track)
        codes, keys = create_batch(number)
        assert sorted(entry.key for entry in entries) == sorted(keys)
        assert len(gallery) == BASE + BATCH
        assert np.array_equal(gallery.store.read_codes(keys), codes)
    return number


def write_indefinitely(path: Path, acknowledged, in_place: bool) -> None:
    gallery = Gallery.open(path) if in_place else Gallery.load(path)
    for number in itertools.count(find_newest_batch(gallery) + 1):
        with gallery.store.lock_for_writing():
            gallery.remove(pids=["visitor"])
            gallery.add(*create_batch(number), ["visitor"] * BATCH, tracks=[number] * BATCH)
        gallery.save(path)
        acknowledged.value = number


def read_indefinitely(path: Path, acknowledged, reads) -> None:
    gallery = Gallery.open(path)
    while True:
        declared = acknowledged.value
        assert find_newest_batch(gallery) >= declared
        reads.value += 1
        time.sleep(0.03)


def get_journal_mtime(path: Path) -> int | None:
    try:
        return Path(f"{path}-journal").stat().st_mtime_ns
    except FileNotFoundError:
        return None


def kills() -> None:
    """Each writer is killed within 15 ms of beginning to write to the disk, while one reader runs throughout."""
    rng, path = np.random.default_rng(SEEDS[0]), SCRATCH / "killed"
    create_base_gallery(path)
    with Gallery.open(path) as gallery:
        gallery.add(*create_batch(0), ["visitor"] * BATCH, tracks=[0] * BATCH)
    acknowledged, reads, interrupted = fork.RawValue("q", 0), fork.RawValue("q", 0), 0
    reader = fork.Process(target=read_indefinitely, args=(path, acknowledged, reads), daemon=True)
    reader.start()
    for trial in range(TRIALS):
        writer = fork.Process(target=write_indefinitely, args=(path, acknowledged, trial % 10 != 0))
        before = get_journal_mtime(path)
        writer.start()
        while get_journal_mtime(path) in (None, before):
            assert writer.is_alive()
            time.sleep(0.0005)
        time.sleep(rng.uniform(0, 0.015))
        writer.kill()
        writer.join()
        interrupted += get_journal_mtime(path) is not None
        with Gallery.open(path) as gallery, gallery.store.lock_for_reading():
            assert find_newest_batch(gallery) - acknowledged.value in (0, 1)
            acknowledged.value = find_newest_batch(gallery)  # What has been seen may not be lost either.
            gallery.store.verify_checksums()
        assert reader.is_alive()
    reader.kill()
    print_header("Writers killed", "Of them, in mid-transaction", "Finished writes, none lost", "Reads, all sound")
    print_row(TRIALS, interrupted, acknowledged.value, reads.value)


def collect_search_results(path: Path, probes: np.ndarray) -> list[object]:
    with Gallery.open(path) as gallery:
        found = gallery.search(probes), gallery.search(probes, by_person=True, exclude_camid=1, since=100)
        arrays = [array.tolist() for hits in found for array in vars(hits).values()]
        code = gallery.read_matcher().encode_probe(np.ones((1, 24)))
        return [len(gallery), "7" in gallery, arrays, code.tolist()]


def damage() -> None:
    rng, valid, path = np.random.default_rng(SEEDS[0]), SCRATCH / "sound", SCRATCH / "damaged"
    probes = create_base_gallery(valid)
    expected, data = collect_search_results(valid, probes), valid.read_bytes()
    print_header("Damage", "Trials", "An error", "The same answers", "Other answers")
    for name, size in (("A flipped bit", 0), ("512 zeroed bytes", 512), ("4,096 zeroed bytes", 4096)):
        outcomes, trials = Counter(), TRIALS // (4 if size else 2)
        for _ in range(trials):
            damaged, index = bytearray(data), rng.integers(len(data))
            if size:
                damaged[index // size * size : (index // size + 1) * size] = bytes(size)
            else:
                damaged[index] ^= 1 << rng.integers(8)
            path.write_bytes(damaged)
            try:
                outcome = "same" if collect_search_results(path, probes) == expected else "other"
            except StorageError:
                outcome = "error"
            outcomes[outcome] += 1
        print_row(name, trials, outcomes["error"], outcomes["same"], outcomes["other"])


if __name__ == "__main__":
    main(kills, damage)
