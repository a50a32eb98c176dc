"""Six MOT15 videos as one site, with a real tracker's boxes, and IDF1 over those boxes.

CMAE_REID_MOT15 names the directory `data` of the repository cheind/py-motmetrics, at commit 908cfbe.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
from common import ROOT
from scipy import sparse

from cmae_reid.data.times import format_time
from cmae_reid.data.tracks import Tracks
from cmae_reid.linking.metrics import compute_matched_total
from cmae_reid.paths import get_cache_directory
from cmae_reid.workflows.crop import crop

FRAME_RATES = {
    "PETS09-S2L1": 7,
    "TUD-Stadtmitte": 25,
    "TUD-Campus": 25,
    "ETH-Sunnyday": 14,
    "ADL-Rundle-6": 30,
    "KITTI-17": 10,
}
START_TIME, MIN_IOU = 1.7e9, 0.5


def crop_videos() -> Path:
    """Return the directory of the crops. All the videos start at the same time, which says nothing about them."""
    data, directory = Path(os.environ["CMAE_REID_MOT15"]), get_cache_directory() / "benchmarks" / "mot15"
    for name, fps in FRAME_RATES.items():
        if not (directory / name).exists():
            video, boxes = data / "train" / "sequences_in_videos" / f"{name}.avi", data / "test" / f"{name}.txt"
            crop(video, boxes, directory, camera=name, start=format_time(START_TIME), fps=fps)
    return directory


@cache
def match_boxes(name: str) -> tuple[list[tuple[int, int, list[int]]], int]:
    """Return each tracked box's id, frame and overlapping true people, and the number of true boxes."""
    data = Path(os.environ["CMAE_REID_MOT15"])
    truth, tracked = (
        np.loadtxt(data / path, delimiter=",") for path in (f"train/{name}/gt/gt.txt", f"test/{name}.txt")
    )
    truth = truth[truth[:, 6] == 1]
    if (path := ROOT / "mot15" / name / "people.csv").exists():
        people = dict(np.loadtxt(path, int, delimiter=",", skiprows=1).tolist())
        truth[:, 1] = [people[pid] for pid in truth[:, 1]]
    boxes = []
    for frame, track, *box in tracked[:, :6]:
        others, corner, size = truth[truth[:, 0] == frame], np.array(box[:2]), np.array(box[2:])
        sides = np.minimum(corner + size, others[:, 2:4] + others[:, 4:6]) - np.maximum(corner, others[:, 2:4])
        overlaps = sides.clip(0).prod(axis=1)
        is_match = overlaps >= MIN_IOU * (size.prod() + others[:, 4:6].prod(axis=1) - overlaps)
        boxes.append((int(track), int(frame), others[is_match, 1].astype(int).tolist()))
    return boxes, len(truth)


def compute_idf1(tracks: Tracks, people: np.ndarray) -> float:
    """Return IDF1 in percent. A box belongs to the part of its track that is nearest in time."""
    parts: Mapping[tuple[str, str], list[int]] = defaultdict(list)
    for index, (camid, track) in enumerate(tracks.names):
        parts[camid, track.partition("@")[0].partition("part")[0]].append(index)
    overlaps, true_people, box_count = Counter(), {}, 0
    for name, fps in FRAME_RATES.items():
        boxes, true_count = match_boxes(name)
        box_count += len(boxes) + true_count
        for track, frame, pids in boxes:
            if own := parts[name, str(track)]:
                time = START_TIME + (frame - 1) / fps
                part = own[np.argmin(np.maximum(tracks.start_times[own] - time, time - tracks.end_times[own]))]
                overlaps.update((people[part], true_people.setdefault((name, pid), len(true_people))) for pid in pids)
    table = sparse.csr_array((list(overlaps.values()), tuple(np.transpose(list(overlaps)))))
    return 200 * compute_matched_total(table) / box_count
