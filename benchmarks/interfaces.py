"""Each feature through each interface, at two sizes: python benchmarks/interfaces.py [PART...]

It needs CMAE_REID_MARKET. The crops are of Market-1501's test people with even numbers, whom no setting for speed was
chosen on. A time is the wall seconds of one run. Python's is in a process that has linked before, and a command's
is of a whole process, with the checkpoint's graph cached. SIZES in the environment changes the factors.
"""

import io
import os
import re
import shutil
import statistics
import subprocess
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from functools import partial
from itertools import chain
from pathlib import Path

import httpx
from common import COMMAND, OSNET, SCRATCH, main, measure_seconds, print_header, print_row
from market_site import hide_people, load_market_site, write_manifest

from cmae_reid import InputError, Matcher, OnlineLinker, fit, index, link, search
from cmae_reid.data.samples import Sample, group_by_track
from cmae_reid.data.synthetic_site import film_site
from cmae_reid.export import export
from cmae_reid.workflows.crop import crop
from cmae_reid.workflows.evaluate_people import evaluate_people
from cmae_reid.workflows.track import track
from cmae_reid_torchreid.train import train

FACTORS = [int(factor) for factor in os.environ.get("SIZES", "1,10").split(",")]
CROP_COUNT, VIDEO_PERSON_COUNT = 500, 10  # At a factor of 1.
BATCH_TRACK_COUNT, REQUEST_COUNT = 20, 9
DETECTOR = OSNET.with_name("pedestrian-detection-adas-0002.xml")

type Job = tuple[Callable[[], object], str]
"""A call in Python, and the command that does the same. Both run in a directory from `create_workspace`."""
type Timings = dict[tuple[str, str], float]
"""Seconds, under the feature and the interface."""


def select_tracks(factor: int) -> tuple[list[Sample], list[list[Sample]]]:
    """Return the site's earliest crops, and the tracks that come next."""
    samples = [sample for sample in load_market_site()["gallery"] if sample.pid and int(sample.pid[1:]) % 2 == 0]
    samples.sort(key=lambda sample: sample.time)
    site, later = samples[: factor * CROP_COUNT], samples[factor * CROP_COUNT :]
    tracks = {sample.track for sample in site}
    later = [sample for sample in later if sample.track not in tracks]
    return site, [[later[row] for row in rows] for rows in group_by_track(later)]


def create_workspace(factor: int) -> Path:
    """Return a directory with the inputs of the jobs."""
    shutil.rmtree(directory := SCRATCH / "workspace", ignore_errors=True)
    directory.mkdir()
    site, later_tracks = select_tracks(factor)
    write_manifest(directory / "site.csv", hide_people(site))
    write_manifest(directory / "truth.csv", site)
    write_manifest(directory / "batch.csv", hide_people(list(chain(*later_tracks[:BATCH_TRACK_COUNT]))))
    (directory / "invalid.csv").write_text((directory / "site.csv").read_text() + "late.png,,1,1,yesterday\n")
    shutil.copy(later_tracks[0][0].key, directory / "probe.jpg")
    shutil.copy(OSNET, directory / "osnet.pth")
    return directory


def run_command(command: str, expected_status: int = 0) -> None:
    result = subprocess.run([*COMMAND, *command.split()], capture_output=True, text=True)
    assert result.returncode == expected_status, result.stderr


def time_jobs(jobs: dict[str, Job], factor: int, prepare_inputs: Callable[[], object] = tuple) -> Timings:
    """Run the jobs in order through each interface. A job reads the outputs of those before it."""
    timings = {}
    for interface in ("Python", "Command"):
        with chdir(create_workspace(factor)):
            prepare_inputs()
            for name, (call, command) in jobs.items():
                job = call if interface == "Python" else partial(run_command, command, int("invalid" in command))
                timings[name, interface] = measure_seconds(job, 1)
    return timings


def print_timings(measure: Callable[[int], Timings]) -> None:
    by_factor = [measure(factor) for factor in FACTORS]
    print_header("Feature", "Interface", *(f"Seconds at {factor}×" for factor in FACTORS))
    for key in sorted(by_factor[0]):
        print_row(*key, *(f"{timings[key]:.3g}" for timings in by_factor))


def link_invalid_manifest() -> None:
    with suppress(InputError):
        link("invalid.csv", "refused", backbone="osnet.pth")


CROP_JOBS: dict[str, Job] = {
    "A refusal": (link_invalid_manifest, "link invalid.csv --backbone osnet.pth --out refused"),
    "`link --backbone`": (
        partial(link, "site.csv", "fitted", backbone="osnet.pth"),
        "link site.csv --backbone osnet.pth --out fitted",
    ),
    "`link --model`": (
        partial(link, "site.csv", "people", model="fitted/site.cmae"),
        "link site.csv --model fitted/site.cmae --out people",
    ),
    "`link`, again": (
        partial(link, "site.csv", "people", model="fitted/site.cmae"),
        "link site.csv --model fitted/site.cmae --out people",
    ),
    "`evaluate --people`": (
        partial(evaluate_people, "people", "truth.csv"),
        "evaluate --people people --truth truth.csv",
    ),
    "`link --append`": (partial(link, "batch.csv", "people", append=True), "link batch.csv --append --out people"),
    "`link --remove-person`": (partial(link, out="people", remove_person=2), "link --remove-person 2 --out people"),
    "`search`": (partial(search, "people/people.gallery", "probe.jpg"), "search people/people.gallery probe.jpg"),
    "`index`": (
        partial(index, "fitted/site.cmae", "site.csv", "site.gallery"),
        "index fitted/site.cmae site.csv --out site.gallery",
    ),
    "`export --camera --checkpoint`": (
        lambda: export(Matcher.load("fitted/site.cmae"), "exported", "1", checkpoint=True),
        "export fitted/site.cmae --camera 1 --checkpoint --out exported",
    ),
}
FIT_JOBS: dict[str, Job] = {
    f"`fit --site --epochs {epochs}`": (
        partial(fit, site="site.csv", backbone="osnet.pth", epochs=epochs, out=f"{epochs}.cmae"),
        f"fit --site site.csv --backbone osnet.pth --epochs {epochs} --out {epochs}.cmae",
    )
    for epochs in (0, 1)
}
VIDEO_JOBS: dict[str, Job] = {
    "`track`": (
        partial(track, "videos/near.mp4", "boxes.txt", detector=DETECTOR),
        f"track videos/near.mp4 --detector {DETECTOR} --out boxes.txt",
    ),
    "`crop`": (
        partial(crop, "videos/near.mp4", "videos/near.txt", "crops"),
        "crop videos/near.mp4 videos/near.txt --out crops",
    ),
    "`link` on videos": (
        partial(link, "videos.csv", "people", backbone="osnet.pth"),
        "link videos.csv --backbone osnet.pth --out people",
    ),
    "`link --append --render`": (
        partial(link, out="people", append=True, render=True),
        "link --append --render --out people",
    ),
}


def report_crops() -> None:
    print_timings(partial(time_jobs, CROP_JOBS))


def time_fits(factor: int) -> Timings:
    timings = time_jobs(FIT_JOBS, factor)
    for epochs, name in enumerate(FIT_JOBS):
        arguments = "--config-file torchreid/adapt_site -t site.csv model.load_weights osnet.pth data.workers 0"
        with chdir(create_workspace(factor)), redirect_stdout(io.StringIO()):
            job = partial(train, [*arguments.split(), "cmae.epochs", str(epochs)])
            timings[name, "Stage"] = measure_seconds(job, 1)
    return timings


def report_fits() -> None:
    print_timings(time_fits)


def write_videos(factor: int) -> None:
    cameras = film_site("videos", factor * VIDEO_PERSON_COUNT, seed=11)
    rows = [f"videos/{camera}.mp4,{camera},2024-05-01T09:00Z,videos/{camera}.txt\n" for camera in cameras]
    Path("videos.csv").write_text("video,camera,start,boxes\n" + "".join(rows))


def report_videos() -> None:
    """Three videos of drawn people, with their boxes. `track` and `crop` take the sharp one."""
    print_timings(lambda factor: time_jobs(VIDEO_JOBS, factor, partial(write_videos, factor)))


@contextmanager
def open_server(directory: str) -> Iterator[httpx.Client]:
    with subprocess.Popen([*COMMAND, "serve", directory, "--port", "0"], stdout=subprocess.PIPE, text=True) as server:
        try:
            address, token = re.search(r"(http://\S+)/\?token=(\S+)", server.stdout.readline()).groups()
            headers, hooks = {"authorization": f"Bearer {token}"}, {"response": [httpx.Response.raise_for_status]}
            with httpx.Client(base_url=address, headers=headers, event_hooks=hooks, timeout=None) as client:
                yield client
        finally:
            server.terminate()


def measure_median(request: Callable[[int], object]) -> float:
    """Return the median seconds of `request` of each number from 1."""
    return statistics.median(measure_seconds(partial(request, number + 1), 1) for number in range(REQUEST_COUNT))


def time_requests(factor: int) -> Timings:
    later_tracks = select_tracks(factor)[1]

    def add_track(number: int) -> None:
        samples = later_tracks[number]
        linker.add_track([sample.key for sample in samples], samples[0].camid, samples[0].track, samples[0].time)

    def post_track(number: int) -> None:
        samples = later_tracks[number]
        fields = {"camid": samples[0].camid, "track": samples[0].track, "start": str(samples[0].time)}
        client.post("/tracks", data=fields, files=[("images", Path(sample.key).read_bytes()) for sample in samples])

    def mark_next_pair(_: int) -> None:
        first, second = client.get("/links/pairs").json()["tracks"]
        names = {
            f"{key}_{side}": shown[key] for side, shown in (("a", first), ("b", second)) for key in ("camid", "track")
        }
        client.post("/links/feedback", json=names | {"same": False})

    timings = {}
    with chdir(create_workspace(factor)):
        link("site.csv", "people", backbone="osnet.pth")
        shutil.copytree("people", "served")
        with OnlineLinker.open("people") as linker:
            timings["Adding a track", "Python"] = measure_median(add_track)
            timings["A person's route", "Python"] = measure_median(linker.find_person)
            timings["Erasing a person", "Python"] = measure_median(lambda number: linker.remove_person(3 * number))
        with open_server("served") as client:
            requests = {
                "Adding a track": post_track,
                "A person's route": lambda number: client.get(f"/links/people/{number}"),
                "A search": lambda _: client.post("/search", files={"images": Path("probe.jpg").read_bytes()}),
                "The next pair, and its mark": mark_next_pair,
                "The charts' figures": lambda _: client.get("/links/statistics"),
                "The events": lambda _: client.get("/events"),
                "Writing the files": lambda _: client.post("/links/files"),
                "Erasing a person": lambda number: client.delete(f"/people/{3 * number}"),
            }
            for name, request in requests.items():
                timings[name, "Server"] = measure_median(request)
    return timings


def report_requests() -> None:
    """The median of REQUEST_COUNT calls on an output directory of `link`."""
    print_timings(time_requests)


if __name__ == "__main__":
    os.environ["CMAE_REID_CACHE"] = str(SCRATCH / "cache")
    with chdir(create_workspace(1)):  # The first run imports, compiles and converts.
        link("batch.csv", "people", backbone="osnet.pth")
    main(report_crops, report_fits, report_videos, report_requests)
