"""Market-1501 as a site. Its tracks are simulated from its labels, and its times come from its frame numbers."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from cmae_reid.data.samples import Sample, group_by_track
from cmae_reid.datasets.trials import find_dataset_directory

FRAMES_PER_SECOND, MAX_GAP_FRAMES, START_TIME = 25, 250, 1.4e9
SPLITS = {"train": "bounding_box_train", "query": "query", "gallery": "bounding_box_test"}


@cache
def load_market_site() -> dict[str, list[Sample]]:
    """Return each split's labelled samples. Distractors have no person and no track, and junk is excluded.

    A track is one person's images in one sequence of one camera, with no gap of over MAX_GAP_FRAMES. A camera's
    sequences are put end to end.
    """
    root = Path(os.environ["CMAE_REID_MARKET"])
    directory = find_dataset_directory(root, ("market1501", "Market-1501-v15.09.15"), "query", "Market-1501")
    rows, lengths = [], defaultdict(int)
    for split, name in SPLITS.items():
        for path in (directory / name).glob("*.jpg"):
            pid, camera, sequence, frame = map(int, re.match(r"(-?\d+)_c(\d)s(\d)_(\d+)", path.name).groups())
            lengths[camera, sequence] = max(lengths[camera, sequence], frame)
            if pid >= 0:
                rows.append((pid, camera, sequence, frame, split, str(path)))
    splits, previous, track_count = defaultdict(list), (None, 0), 0
    for pid, camera, sequence, frame, split, path in sorted(rows):
        track_count += (pid, camera, sequence) != previous[0] or frame - previous[1] > MAX_GAP_FRAMES
        previous = (pid, camera, sequence), frame
        time = START_TIME + (frame + sum(lengths[camera, earlier] for earlier in range(sequence))) / FRAMES_PER_SECOND
        labels = (f"p{pid}", str(camera), str(track_count)) if pid else (None, str(camera), None)
        splits[split].append(Sample(path, *labels, time))
    return dict(splits)


def hide_people(samples: Sequence[Sample]) -> list[Sample]:
    return [replace(sample, pid=None) for sample in samples]


def write_manifest(path: Path, samples: Sequence[Sample]) -> Path:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", "pid", "camid", "track", "time"])
        writer.writerows([sample.key, sample.pid, sample.camid, sample.track, sample.time] for sample in samples)
    return path


def switch_identities(samples: Sequence[Sample], rng: np.random.Generator) -> list[Sample]:
    """Exchange the second halves of random pairs of one camera's tracks, so that a twentieth have two people."""
    samples, groups = list(samples), group_by_track(samples)
    eligible = [rows for rows in groups if len(rows) > 1]
    chosen = [eligible[index] for index in rng.permutation(len(eligible))[: len(groups) // 20]]
    chosen.sort(key=lambda rows: samples[rows[0]].camid)
    for first, second in zip(chosen[::2], chosen[1::2], strict=False):
        for own, other in ((first, second), (second, first)):
            if samples[own[0]].camid == samples[other[0]].camid:
                for row in own[len(own) // 2 :]:
                    samples[row] = replace(samples[row], track=samples[other[0]].track, time=samples[other[0]].time)
    return samples
