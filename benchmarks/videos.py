"""`link` from video files: IDF1 by py-motmetrics, speed and memory.

CMAE_REID_MOT15 is as in video_site.py. Tracks are kept in the cache directory, under benchmarks/videos.
"""

import os
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import av
import cv2
import motmetrics
import numpy as np
import psutil
from common import BACKBONES, COMMAND, OSNET, ROOT, SCRATCH, SHARED, main, print_header, print_row
from scipy.cluster.hierarchy import fcluster, linkage
from video_site import FRAME_RATES, MIN_IOU, START_TIME

from cmae_reid import fit, link
from cmae_reid.arrays import l2_normalise
from cmae_reid.data.tracks import Tracks
from cmae_reid.model.encoding import encode_source
from cmae_reid.paths import get_cache_directory
from cmae_reid.video.box_table import compute_iou
from cmae_reid.video.store import VideoFiles
from cmae_reid.workflows.video_site import VideoOptions, collect_samples, find_sources, read_sources

PETS = "PETS09-S2L1"
DETECTOR = SHARED / "models" / "pedestrian-detection-adas-0002.xml"
CACHE = get_cache_directory() / "benchmarks" / "videos"
OPTIONS = VideoOptions(DETECTOR, start=START_TIME)
# Each half's left and right edge, the factor by which it is shrunk, and its gains for red, green and blue.
HALVES = {"left": (0, 460, 1, (1, 1, 1)), "right": (308, 768, 2, (1.15, 0.95, 0.7))}
SPEED_VIDEOS = [PETS]
DETECT_ONLY = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from cmae_reid.parallel import get_cpu_count
from cmae_reid.video.decoding import open_video
from cmae_reid.video.detection import load_detector
detector, frames = load_detector(sys.argv[2]), open_video(Path(sys.argv[1])).frames
with ThreadPoolExecutor(get_cpu_count()) as pool:
    list(pool.map(lambda frame: detector(frame.read()), frames, buffersize=2 * get_cpu_count()))
"""


def get_video_path(name: str) -> Path:
    return Path(os.environ["CMAE_REID_MOT15"]) / "train" / "sequences_in_videos" / f"{name}.avi"


def convert_to_corners(rows: np.ndarray) -> np.ndarray:
    """Return MOTChallenge's rows as frame, id, left, top, right and bottom."""
    return np.hstack([rows[:, :4], rows[:, 2:4] + rows[:, 4:6]])


def read_truth(name: str) -> np.ndarray:
    truth = np.loadtxt(Path(os.environ["CMAE_REID_MOT15"]) / "train" / name / "gt" / "gt.txt", delimiter=",")
    if (path := ROOT / "mot15" / name / "people.csv").exists():
        people = dict(np.loadtxt(path, int, delimiter=",", skiprows=1).tolist())
        truth[:, 1] = [people[pid] for pid in truth[:, 1]]
    return convert_to_corners(truth[truth[:, 6] == 1])


def compute_idf1(videos: list[tuple[np.ndarray, np.ndarray]]) -> float:
    """Return IDF1 in percent over each video's (true, predicted) rows. An id means one person in all of them."""
    accumulator = motmetrics.MOTAccumulator(auto_id=True)
    for truth, boxes in videos:
        for frame in np.union1d(truth[:, 0], boxes[:, 0]):
            true_rows, rows = truth[truth[:, 0] == frame], boxes[boxes[:, 0] == frame]
            overlaps = compute_iou(true_rows[:, None, 2:], rows[:, 2:])
            accumulator.update(true_rows[:, 1], rows[:, 1], np.where(overlaps >= MIN_IOU, 1 - overlaps, np.nan))
    return 100 * float(motmetrics.metrics.create().compute(accumulator, metrics=["idf1"])["idf1"].iloc[0])


def link_videos(paths: list[Path], name: str) -> tuple[Path, object]:
    """Run `link` with its default detector and backbone in a new directory, which starts with the cached tracks."""
    collect_samples(read_sources(find_sources(paths), OPTIONS), CACHE / name)
    directory = Path(shutil.copytree(CACHE / name, SCRATCH / name))
    return directory, link(paths, directory, backbone=BACKBONES["omz-0277"], detector=DETECTOR, start=START_TIME)


def read_linked_boxes(directory: Path, name: str) -> np.ndarray:
    return convert_to_corners(np.loadtxt(directory / "boxes" / f"{name}.txt", delimiter=","))


def number_tracks(directory: Path, name: str, numbers: dict[str, int] | None = None) -> np.ndarray:
    """Return the tracker's rows, with its own ids or with `numbers`."""
    tracked = VideoFiles(directory, name).read_tracks()
    boxes = tracked.boxes if numbers is None else tracked.number_boxes(numbers)
    return np.column_stack([boxes["frame"], boxes["track"], boxes["corners"]])


def accuracy() -> None:
    """Each video by itself."""
    print_header("Video", "Tracker's IDF1", "IDF1", "Tracks", "People", "True people")
    for name in FRAME_RATES:
        directory, _ = link_videos([get_video_path(name)], name)
        truth, tracked, linked = read_truth(name), number_tracks(directory, name), read_linked_boxes(directory, name)
        counts = [len(np.unique(rows[:, 1])) for rows in (tracked, linked, truth)]
        print_row(name, compute_idf1([(truth, tracked)]), compute_idf1([(truth, linked)]), *counts)


def write_half(name: str) -> tuple[Path, np.ndarray]:
    """Return one half of PETS as a video, and the true boxes of which at least half is in it."""
    (left, right, factor, gains), path = HALVES[name], CACHE / f"{name}.avi"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with av.open(get_video_path(PETS)) as source, av.open(path, "w") as output:
            stream = output.add_stream("mpeg4", FRAME_RATES[PETS], options={"qmin": "2", "qmax": "2"})
            size = stream.codec_context.width, stream.codec_context.height = (right - left) // factor, 576 // factor
            for frame in source.decode(video=0):
                pixels = cv2.resize(frame.to_ndarray(format="rgb24")[:, left:right], size, interpolation=cv2.INTER_AREA)
                output.mux(stream.encode(av.VideoFrame.from_ndarray(cv2.multiply(pixels, (*gains, 0)), format="rgb24")))
            output.mux(stream.encode())
    truth = read_truth(PETS)
    widths = truth[:, 4] - truth[:, 2]
    truth[:, [2, 4]] = truth[:, [2, 4]].clip(left, right) - left
    truth = truth[truth[:, 4] - truth[:, 2] >= widths / 2]
    truth[:, 2:] /= factor
    return path, truth


def halves() -> None:
    """Two overlapping halves of PETS as two cameras, beside average linkage of the backbone's cosines."""
    paths, truths = zip(*map(write_half, HALVES), strict=True)
    directory, result = link_videos(list(paths), "halves")

    def score_boxes(boxes: list[np.ndarray]) -> tuple[float, int]:
        return compute_idf1(list(zip(truths, boxes, strict=True))), len(np.unique(np.concatenate(boxes)[:, 1]))

    site = collect_samples(read_sources(find_sources(list(paths)), OPTIONS), directory).site
    tracks = Tracks.from_samples(site.samples)

    def score_people(people: np.ndarray) -> tuple[float, int]:
        numbers = {name: {} for name in HALVES}
        for (camid, track), person in zip(tracks.names, people.tolist(), strict=True):
            numbers[camid][track] = person
        return score_boxes([number_tracks(directory, name, numbers[name]) for name in HALVES])

    codes = np.concatenate([batch.values for batch in encode_source(result.matcher.plain(), site, "either")])
    tree = linkage(tracks.compute_means(l2_normalise(codes)), "average", "cosine")
    print_header("Method", "IDF1", "People")
    print_row("Tracker", *score_people(np.arange(len(tracks))))
    cuts = (fcluster(tree, count, "maxclust") for count in range(8, 17))
    print_row("Plain cosine, in hindsight", *max(map(score_people, cuts)))
    print_row("link", *score_boxes([read_linked_boxes(directory, name) for name in HALVES]))


def fit_model(backbone: Path) -> Path:
    """Return a model that was fitted on another video."""
    if not (path := CACHE / f"{backbone.stem}.cmae").exists():
        site = collect_samples(
            read_sources(find_sources(get_video_path("TUD-Stadtmitte")), OPTIONS), CACHE / "TUD-Stadtmitte"
        ).site
        rows = [(sample.key, sample.camid, sample.track) for sample in site.samples]
        fit(
            site=dict(zip(("path", "camid", "track"), zip(*rows, strict=True), strict=True)),
            backbone=backbone,
            out=path,
        )
    return path


def measure_processor_seconds(*command: object) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def speed() -> None:
    """Processor seconds of whole processes, start-up included."""
    print_header("Video", "Backbone", "Decoding and detection", "link", "Ratio")
    for name in SPEED_VIDEOS:
        baseline = measure_processor_seconds(sys.executable, "-c", DETECT_ONLY, get_video_path(name), DETECTOR)
        for backbone in ("omz-0277", "OSNet, MSMT17"):
            options = "--model", fit_model(BACKBONES[backbone]), "--detector", DETECTOR
            directory = SCRATCH / f"speed {name} {backbone}"
            seconds = measure_processor_seconds(*COMMAND, "link", get_video_path(name), *options, "--out", directory)
            print_row(name, backbone, baseline, seconds, f"{seconds / baseline:.2f}")


def repeat_video(source_path: Path, path: Path, count: int) -> None:
    with av.open(path, "w") as output:
        frame_count = 0
        for repeat in range(count):
            with av.open(source_path) as source:
                if not repeat:
                    stream = output.add_stream_from_template(source.streams.video[0])
                for packet in filter(lambda packet: packet.size, source.demux(video=0)):
                    packet.pts = packet.dts = frame_count
                    packet.stream, frame_count = stream, frame_count + 1
                    output.mux(packet)


def measure_peak_gigabytes(*command: object) -> float:
    """Sample the resident size. The peak that the kernel reports starts at the size of this process."""
    child, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while child.poll() is None:
        peak = max(peak, child.memory_info().rss)
        time.sleep(0.02)
    assert child.returncode == 0, command
    return peak / 1e9


def memory() -> None:
    """A video once and ten times over. The stride keeps the run short."""
    print_header("Repeats", "Peak GB")
    for count in (1, 10):
        repeat_video(get_video_path("TUD-Stadtmitte"), path := SCRATCH / f"repeated{count}.avi", count)
        options = "--model", fit_model(OSNET), "--detector", DETECTOR, "--stride", 4, "--out", SCRATCH / path.stem
        print_row(count, f"{measure_peak_gigabytes(*COMMAND, 'link', path, *options):.3f}")


if __name__ == "__main__":
    main(accuracy, halves, speed, memory)
