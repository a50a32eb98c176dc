import csv
import shutil
from datetime import UTC, datetime, timedelta

import av
import numpy as np
import pytest
from distributed import LocalCluster

from cmae_reid import InputError, fit, link
from cmae_reid.video import decoding
from cmae_reid.video.rendering import get_person_colour
from cmae_reid.workflows.video_outputs import erase_video_tracks, write_video_outputs
from cmae_reid.workflows.video_site import VideoOptions, collect_samples, find_sources, read_sources

START = datetime(2024, 5, 1, 9, 30, tzinfo=UTC)
PEOPLE = {"door": [1, 2, 3, 4, 5, 6], "hall": [6, 4, 2, 1, 3, 5]}


@pytest.fixture(scope="module")
def originals(film_people, tmp_path_factory):
    directory = tmp_path_factory.mktemp("originals")
    return directory, {name: film_people(directory / f"{name}.mkv", PEOPLE[name], len(name)) for name in PEOPLE}


@pytest.fixture
def videos(originals, tmp_path):
    return shutil.copytree(originals[0], tmp_path / "recordings")


@pytest.fixture
def truth(originals):
    return originals[1]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "people"


def decode_frames(path):
    return [frame.read().astype(int) for frame in decoding.open_video(path).frames]


def list_track_names(site):
    return sorted({(sample.camid, sample.track) for sample in site.samples})


def match_numbers(true_rows, rows):
    """Return the pairs of a true person and a number that share a box."""
    people = {(frame, *corners): person for frame, person, *corners in true_rows.tolist()}
    return {(people[frame, *corners], number) for frame, number, *corners in rows.tolist()}


def test_link_numbers_and_renders_people(videos, truth, detector, site_model, read_boxes, cli, out):
    result = cli("link", videos, "--model", site_model, "--out", out, "--start", START.isoformat(), "--render")
    assert result.status == 0, result.err
    boxes = {name: read_boxes(out / "boxes" / f"{name}.txt") for name in PEOPLE}
    pairs = match_numbers(truth["door"], boxes["door"])
    assert len(pairs) == len({number for _, number in pairs}) == 6
    assert match_numbers(truth["hall"], boxes["hall"]) == pairs
    visits = list(csv.DictReader((out / "visits.csv").read_text("utf-8-sig").splitlines()))
    assert len(visits) == 6
    assert min(datetime.fromisoformat(visit["start"]) for visit in visits) == START + timedelta(seconds=0.2)
    for name, rows in boxes.items():
        with av.open(out / "videos" / f"{name}.mp4") as container:
            codec = container.streams.video[0].codec_context
            assert (codec.name, codec.pix_fmt, container.duration / av.time_base) == ("h264", "yuv420p", 52 / 5)
        frames = decode_frames(out / "videos" / f"{name}.mp4")
        for frame, number, left, top, *_ in rows[rows[:, 3] > 20]:
            assert abs(frames[frame - 1][top - 3, left + 2] - get_person_colour(number)).max() < 60


def test_each_video_is_decoded_once_and_then_reused(videos, detector, site_model, out, monkeypatch):
    decoded_frames, decode_packet = [], decoding._decode_packet

    def count_frames(*arguments, **options):
        decoded_frames.extend(frames := decode_packet(*arguments, **options))
        return frames

    monkeypatch.setattr(decoding, "_decode_packet", count_frames)
    expected = link(videos, out, model=site_model).people
    assert len(decoded_frames) == 2 * (52 + 1)  # The first frame also identifies the recording.
    written_time = (out / "boxes" / "door.txt").stat().st_mtime_ns
    assert link(videos.rename(videos.with_name("moved")), out, model=site_model).people == expected
    assert detector.call_count == 2 * 52 and len(decoded_frames) == 2 * (52 + 2)
    assert (out / "boxes" / "door.txt").stat().st_mtime_ns == written_time


def test_interrupted_link_continues(videos, detector, out, tmp_path):
    expected = collect_samples(read_sources(find_sources(videos)), tmp_path / "expected").site
    detector.call_count, detector.max_call_count = 0, 80
    with pytest.raises(KeyboardInterrupt):
        collect_samples(read_sources(find_sources(videos)), out)
    detector.call_count, detector.max_call_count = 0, np.inf
    site = collect_samples(read_sources(find_sources(videos)), out).site
    assert detector.call_count < 36
    assert [sample.read().tobytes() for sample in site.samples] == [s.read().tobytes() for s in expected.samples]


def test_damaged_videos_are_reported_and_the_rest_is_linked(videos, detector, site_model, cli, out):
    (videos / "yard.mp4").write_bytes(b"Not a video")
    content = (videos / "hall.mkv").read_bytes()
    (videos / "hall.mkv").write_bytes(content[: len(content) // 2])
    result = cli("link", videos, "--model", site_model, "--out", out, "--render")
    assert result.status == 3
    assert "yard.mp4 is not a video" in result.err and "hall.mkv is truncated" in result.err
    assert sorted(path.name for path in (out / "videos").iterdir()) == ["door.mp4", "hall.mp4"]
    assert (out / "boxes" / "hall.txt").stat().st_size


def test_video_that_becomes_unreadable_keeps_its_tracks(videos, detector, out):
    expected = collect_samples(read_sources(find_sources(videos)), out).site
    (videos / "hall.mkv").write_bytes(b"Not a video")
    collected = collect_samples(read_sources(find_sources(videos)), out)
    assert collected.site == expected and len(collected.failures) == 1


def test_start_is_from_the_table_then_the_option_then_the_metadata(film_people, detector, tmp_path, out):
    for name, creation_time in {"a": "2023-01-01T00:00:00Z", "b": "2023-01-01T00:00:00Z", "c": "1970-01-01"}.items():
        film_people(tmp_path / f"{name}.mkv", [1], creation_time=creation_time)
    table = {"video": sorted(tmp_path.glob("*.mkv")), "start": ["2025-06-01T00:00:00Z", None, None]}

    def list_years(start):
        samples = collect_samples(read_sources(find_sources(table), VideoOptions(start=start)), out).site.samples
        return list({s.camid: s.time and datetime.fromtimestamp(s.time, UTC).year for s in samples}.values())

    assert list_years(None) == [2025, 2023, None]
    assert list_years(START) == [2025, 2024, 2024]
    with pytest.raises(InputError, match="cannot both begin"):
        collect_samples(read_sources(find_sources(table | {"camera": ["door"] * 3}), VideoOptions(start=START)), out)


def test_append_keeps_earlier_videos_and_expires_old_ones(videos, truth, detector, site_model, read_boxes, out):
    latest = shutil.copy(videos / "door.mkv", videos / "latest.mkv")
    first = link(latest, out, model=site_model, start=START, append=True, render=True).people
    shutil.copy(videos / "hall.mkv", latest)
    second = link(latest, out, start=START + timedelta(minutes=5), append=True).people
    assert first.items() < second.items() and len(second) == 12 and ("latest", "1_2") in second
    assert match_numbers(truth["hall"], read_boxes(out / "boxes" / "latest_2.txt")) == match_numbers(
        truth["door"], read_boxes(out / "boxes" / "latest.txt")
    )

    third = link(videos / "door.mkv", out, start=START + timedelta(days=3), append=True, keep_days=1).people
    assert {camid for camid, _ in third} == {"door"}
    assert [path.name for path in out.rglob("latest*")] == []
    assert link(latest, out, append=True).people == third


def test_remove_person_erases_crops_boxes_and_pixels(videos, truth, detector, site_model, read_boxes, cli, out):
    for name, rows in truth.items():
        lines = [f"{frame},{987650 + person},{left},{top},24,64\n" for frame, person, left, top, *_ in rows]
        (videos / f"{name}.txt").write_text("".join(lines))
    table = {"video": [videos / f"{name}.mkv" for name in PEOPLE], "boxes": [videos / f"{name}.txt" for name in PEOPLE]}
    number = link(table, out, model=site_model, render=True).people["door", "987652"]
    assert detector.call_count == 0
    assert cli("link", "--out", out, "--remove-person", number).status == 0

    def check_erasure():
        files = [path for path in out.rglob("*") if path.is_file()]
        assert not [path for path in files if b"987652" in path.read_bytes() + bytes(path)]
        for name, rows in truth.items():
            assert {person for person, _ in match_numbers(rows, read_boxes(out / "boxes" / f"{name}.txt"))} == {
                1,
                3,
                4,
                5,
                6,
            }
            frames = decode_frames(out / "videos" / f"{name}.mp4")
            for frame, _, left, top, right, bottom in rows[rows[:, 1] == 2]:
                assert np.median(frames[frame - 1][top:bottom, left:right]) < 8
                assert not list(out.glob(f"tracks/{name}/crops/{frame:06}_{left}_{top}_*"))

    check_erasure()
    for source in (table, {"video": table["video"]}):  # The second is tracked afresh, with other ids.
        assert len(link(source, out, model=site_model).people) == 10
        check_erasure()


def test_erasure_deletes_a_rendering_whose_original_is_gone(videos, detector, out):
    names = list_track_names(collect_samples(read_sources(find_sources(videos / "door.mkv")), out).site)
    numbers = {name: number for number, name in enumerate(names, 1)}
    write_video_outputs(out, numbers, render=True)
    (videos / "door.mkv").unlink()
    del numbers[names[0]]
    (failure,) = erase_video_tracks(out, names[:1], numbers)
    assert "has been moved" in failure and not list((out / "videos").iterdir())


def test_parts_are_numbered_and_erased_separately(videos, truth, detector, read_boxes, out):
    rows = truth["door"][np.isin(truth["door"][:, 1], [1, 4])]
    (videos / "door.txt").write_text("".join(f"{frame},7,{left},{top},24,64\n" for frame, _, left, top, *_ in rows))
    sources = find_sources({"video": [videos / "door.mkv"], "boxes": [videos / "door.txt"]})
    samples = collect_samples(read_sources(sources), out).site.samples
    first_count = sum(int(sample.key.rsplit("/")[-1][:6]) <= 16 for sample in samples)
    second_part = "door", f"7@{first_count + 1}"
    write_video_outputs(out, {("door", "7"): 1, second_part: 2})
    assert match_numbers(rows, read_boxes(out / "boxes" / "door.txt")) == {(1, 1), (4, 2)}
    for _ in range(2):
        erase_video_tracks(out, [("door", "7")], {second_part: 2})
        site = collect_samples(read_sources(sources), out).site
        assert list_track_names(site) == [second_part]
        assert sorted(map(str, out.rglob("*.png"))) == [sample.key for sample in samples[first_count:]]
        assert match_numbers(rows, read_boxes(out / "boxes" / "door.txt")) == {(4, 2)}


def test_link_never_replaces_an_input_video(videos, detector, site_model, assert_refused, tmp_path):
    (tmp_path / "videos").mkdir()
    path = shutil.copy(videos / "door.mkv", tmp_path / "videos" / "door.mp4")
    assert_refused("is not from `link`", "link", path, "--model", site_model, "--out", tmp_path, "--render")
    assert path.read_bytes() == (videos / "door.mkv").read_bytes()


@pytest.mark.parametrize(("option", "message"), [("--start", "never"), ("--detector", "--detector is 'never'")])
def test_link_refuses_invalid_video_option_before_loading(videos, assert_refused, out, monkeypatch, option, message):
    monkeypatch.setattr("cmae_reid.backbones.loading._load_named", None)
    assert_refused(message, "link", videos, option, "never", "--out", out)


def test_link_refuses_unreadable_images_before_loading(site_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("cmae_reid.backbones.loading._load_named", None)
    (bad_path := tmp_path / "bad.png").write_text("Not an image.")
    table = {"path": [site_directory / "door/0/0.png", bad_path], "camid": ["door", "hall"]}
    with pytest.raises(InputError, match=r"Too few readable images: 1\..*bad\.png"):
        link(table, backbone="network.pth")


def test_wrong_options_are_refused_before_tracking(videos, detector, site_directory, assert_refused, out):
    assert_refused("missing.pth", "link", videos, "--backbone", "missing.pth", "--out", out)
    assert_refused("minimum probability", "link", videos, "--min-probability", 2, "--out", out)
    assert detector.call_count == 0
    with pytest.raises(InputError, match="goes with videos"):
        collect_samples(read_sources(find_sources(site_directory / "manifest.csv"), VideoOptions(stride=2)), out)


@pytest.mark.slow
def test_dask_workers_take_whole_videos(videos, detector, out, tmp_path):
    expected = collect_samples(read_sources(find_sources(videos)), tmp_path / "expected").site
    detector.call_count = 0
    with LocalCluster(
        n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", dashboard_address=None, host="127.0.0.1"
    ) as cluster:
        site = collect_samples(
            read_sources(find_sources(videos), VideoOptions(scheduler=cluster.scheduler_address)), out
        ).site
    assert detector.call_count == 0  # The workers have their own copy of the detector.
    assert [sample.read().tobytes() for sample in site.samples] == [s.read().tobytes() for s in expected.samples]


def test_fit_site_takes_videos(videos, detector):
    matcher = fit(site=[videos / "door.mkv", videos / "hall.mkv"], descriptors=["stripes"]).matcher
    assert len(set(link(videos, model=matcher).people.values())) == 6
