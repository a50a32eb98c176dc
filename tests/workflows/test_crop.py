"""`crop`, against lossless videos whose every frame differs."""

import csv
import tracemalloc
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from cmae_reid import CMAEError
from cmae_reid.data.sources import read_source
from cmae_reid.serialization.atomic_write import sync_directory_tree
from cmae_reid.video.boxes import BoxOptions, read_boxes
from cmae_reid.video.decoding import open_video
from cmae_reid.workflows.crop import crop

FRAMES = np.random.default_rng(0).integers(0, 256, (40, 64, 96, 3), np.uint8)
CLEAN_BOX_TEXT = "1,7,10,20,12,30,0.9,-1,-1,-1\n2,7,11,20,12,30,0.8,-1,-1,-1\n"


def write_video(path, frames=FRAMES, codec="ffv1", pixels="bgr0", rotation=0, **options):
    with av.open(path, "w", options=options) as video:
        stream = video.add_stream(codec, 10)
        stream.cctx.height, stream.cctx.width, stream.cctx.pix_fmt = 64, 96, pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        video.mux(stream.encode())
    return path


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "door.mkv")


@pytest.fixture
def write_boxes(tmp_path):
    def write_file(*rows):
        (tmp_path / "boxes.txt").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
        return tmp_path / "boxes.txt"

    return write_file


def make_static_boxes(track, frames, box=(10, 20, 12, 30)):
    return [(frame, track, *box) for frame in frames]


def get_frame_numbers(samples):
    return [int(Path(sample.key).stem) for sample in samples]


def test_crop_syncs_once_before_commit(video, write_boxes, tmp_path, monkeypatch):
    def record_and_sync(directory):
        staged_counts.append(len(list(directory.rglob("*.*"))))
        assert not (tmp_path / "out" / "manifest.csv").exists()
        sync_directory_tree(directory)

    staged_counts = []
    monkeypatch.setattr("cmae_reid.workflows.crop.sync_directory_tree", record_and_sync)
    monkeypatch.setattr("os.fsync", None)
    result = crop(video, write_boxes(*make_static_boxes(7, range(1, 41))), tmp_path / "out")
    assert staged_counts == [result.crops + 1]


@pytest.mark.parametrize("as_directory", [False, True])
def test_crop_writes_exact_pixels_and_times(video, write_boxes, cli, tmp_path, as_directory):
    options = ["--camera", "door", "--start", "2024-05-01T09:30:00Z", "--out", tmp_path / "out"]
    if as_directory:
        (video := tmp_path / "img1").mkdir()
        (tmp_path / "seqinfo.ini").write_text("[Sequence]\nframeRate=10\n")
        for number, frame in enumerate(FRAMES, 1):
            Image.fromarray(frame).save(video / f"frame{number}.png")
    rows = (1, 1, 10.2, 19.8, 12, 30), (12, 2, -5, -6, 12, 30), (40, 3, 90, 50, 12, 30), (3, 4, 200, 0, 12, 30)
    result = cli("crop", video, write_boxes(*rows), *options)
    assert result.status == 0
    assert "1 of 4 boxes are empty, or outside" in result.err
    expected = FRAMES[0, 20:50, 10:22], FRAMES[11, :24, :7], FRAMES[39, 50:, 90:]
    for source in (tmp_path / "out" / "manifest.csv", tmp_path / "out"):
        samples = read_source(source).samples
        assert [(s.pid, s.camid, s.track) for s in samples] == [(None, "door", track) for track in "123"]
        assert [sample.time - 1714555800 for sample in samples] == pytest.approx([0, 1.1, 3.9], abs=1e-3)
        for sample, pixels in zip(samples, expected, strict=True):
            np.testing.assert_array_equal(sample.read(), pixels)


def test_crop_selects_evenly_spaced_high_quality_boxes(video, write_boxes, tmp_path):
    result = crop(video, write_boxes(*make_static_boxes(1, range(1, 41))), tmp_path / "plain", per_track=4)
    assert get_frame_numbers(read_source(result.manifest).samples) == [6, 16, 26, 36]
    clipped_boxes, low_confidence_boxes = (
        make_static_boxes(1, range(1, 9), (-8, 20, 12, 30)),
        make_static_boxes(1, range(33, 41), (10, 20, 12, 30, 0.2)),
    )
    occluding_boxes = make_static_boxes(2, range(17, 25), (12, 20, 12, 30))
    result = crop(
        video,
        write_boxes(*clipped_boxes, *make_static_boxes(1, range(9, 33)), *low_confidence_boxes, *occluding_boxes),
        tmp_path / "hard",
        per_track=4,
    )
    samples = read_source(result.manifest).samples
    assert get_frame_numbers(sample for sample in samples if sample.track == "1") == [11, 15, 27, 31]
    assert result.tracks == 2


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [("a.mkv", "ffv1", "bgr0"), ("a.avi", "mpeg4", "yuv420p"), ("a.mp4", "libx264", "yuv420p")],
)
def test_crop_reports_only_truncated_video(write_boxes, cli, tmp_path, name, codec, pixels):
    video = write_video(tmp_path / name, FRAMES, codec, pixels, **({"movflags": "faststart"} if "mp4" in name else {}))
    assert crop(video, write_boxes(*make_static_boxes(1, range(1, 41))), tmp_path / "whole").problems == []
    video.write_bytes(video.read_bytes()[: video.stat().st_size * 2 // 3])
    result = cli("crop", video, write_boxes(*make_static_boxes(1, range(1, 5))), "--out", tmp_path / "cut")
    assert (result.status, "truncated" in result.err) == (3, True)
    assert len(read_source(tmp_path / "cut")) == 4


def test_crop_reports_boxes_after_last_frame(video, write_boxes, tmp_path):
    (problem,) = crop(video, write_boxes(*make_static_boxes(1, range(38, 45))), tmp_path / "out").problems
    assert problem.startswith("4 box(es) lie past the end: the last frame is 40")


@pytest.mark.skipif(not hasattr(av.VideoStream, "set_display_rotation"), reason="This PyAV cannot write the tag.")
def test_crop_applies_rotation_as_opencv_does(write_boxes, tmp_path):
    frame = cv2.resize(FRAMES[0, :4, :6], (96, 64), interpolation=cv2.INTER_CUBIC)
    video = write_video(tmp_path / "phone.mp4", [frame], "libx264", "yuv444p", rotation=90)
    (sample,) = read_source(crop(video, write_boxes((1, 1, 0, 0, 40, 90)), tmp_path / "out").manifest).samples
    expected = cv2.VideoCapture(str(video)).read()[1][:90, :40, ::-1]
    assert abs(sample.read().astype(int) - expected).mean() < 3


def test_crop_keeps_tracks_distinct_in_shared_directory(video, write_boxes, tmp_path):
    out, text = tmp_path / "out", write_boxes(*make_static_boxes(7, [1]))
    crop(video, text, out)
    (out / "manifest.csv").write_text((out / "manifest.csv").read_text().replace("\n", ",pid\n", 1)[:-1] + ",ann\n")
    crop(video, text, out, camera="yard")
    with pytest.raises(CMAEError, match="Give `camera`"):
        crop(write_video(tmp_path / "door.mkv", FRAMES[1:3]), text, out)
    crop(tmp_path / "door.mkv", text, out, camera="door")
    before = (out / "manifest.csv").read_bytes()
    with pytest.raises(CMAEError, match="already"):
        crop(video, text, out, camera="door")
    assert (out / "manifest.csv").read_bytes() == before
    rows = [(row["camid"], row["track"], row["pid"]) for row in csv.DictReader(before.decode().splitlines())]
    assert rows == [("door", "7", "ann"), ("yard", "7", ""), ("door", "7_2", "")]
    assert [(s.camid, s.track, s.pid or "") for s in read_source(out).samples] == rows
    assert len(list(out.rglob("*.png"))) == 3


def test_crop_does_not_retain_pixels(write_boxes, tmp_path):
    peak_bytes = []
    for length in (40, 800):
        video = write_video(tmp_path / f"{length}.avi", np.tile(FRAMES, (length // 40, 1, 1, 1)), "rawvideo", "bgr24")
        text = write_boxes(
            *(row for frame in range(1, length, 4) for row in make_static_boxes(frame, [frame], (0, 0, 90, 60)))
        )
        tracemalloc.start()
        crop(video, text, tmp_path / str(length))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < peak_bytes[0] + 500_000  # Holding the crops would take 3,000,000 more.


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN_BOX_TEXT.replace("\n", "\r\n\r\n"),
        CLEAN_BOX_TEXT.replace(",", " "),
        CLEAN_BOX_TEXT.replace(",", ", "),
        CLEAN_BOX_TEXT.replace(",", ";").replace(".", ","),
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n" + CLEAN_BOX_TEXT,
        "".join(reversed(CLEAN_BOX_TEXT.splitlines(keepends=True))) + CLEAN_BOX_TEXT,
        CLEAN_BOX_TEXT.replace(",7,", ",7.000e+00,"),
        CLEAN_BOX_TEXT.replace("1,7", "0,7").replace("2,7", "1,7"),
        CLEAN_BOX_TEXT + "2,8,0,0,9,9,0,7,1\n2,-1,0,0,9,9,0.5,-1,-1\n",
    ],
)
def test_read_boxes_accepts_file_variants(tmp_path, text):
    (tmp_path / "boxes.txt").write_bytes(text.encode())
    read = read_boxes(tmp_path / "boxes.txt", (96, 64))
    assert (read.frames.tolist(), read.tracks.tolist(), read.confidences.tolist()) == ([1, 2], [7, 7], [0.9, 0.8])
    assert read.corners.tolist() == [[10, 20, 22, 50], [11, 20, 23, 50]]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "no boxes"),
        (CLEAN_BOX_TEXT.replace(",7,", ",-1,"), "detections"),
        (CLEAN_BOX_TEXT + "3,7,10,20", "line 3: expected the numbers"),
        (CLEAN_BOX_TEXT.replace("11", '"1,011"'), "line 2: expected the numbers"),
        (CLEAN_BOX_TEXT.replace("11", "nan"), "line 2: a value is not a finite"),
        (CLEAN_BOX_TEXT.replace("2,7", "1,7"), "two boxes for id 7 in frame 1"),
        ("1,7,0.1,0.2,0.1,0.4", "fractions of the frame"),
        ("1,7.5,10,20,12,30", "whole numbers"),
        ("frame,id,a,b,c,d\n" + CLEAN_BOX_TEXT, "must be frame, id, left, top, width, height"),
        ("1,7,500,20,12,30", "No box .* gave a crop"),
    ],
)
def test_crop_names_cause_of_invalid_box_file(video, tmp_path, text, expected_message):
    (tmp_path / "boxes.txt").write_text(text)
    with pytest.raises(CMAEError, match=expected_message):
        crop(video, tmp_path / "boxes.txt", tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_crop_refuses_invalid_arguments(video, write_boxes, assert_refused, tmp_path):
    text, out = write_boxes(*make_static_boxes(1, [1])), ("--out", tmp_path / "out")
    assert_refused("is not a video", "crop", text, text, *out)
    assert_refused("does not exist", "crop", tmp_path / "gone.mp4", text, *out)
    assert_refused("not a valid directory name", "crop", video, text, *out, "--camera", "../up")
    assert_refused("is not a time", "crop", video, text, *out, "--start", "01/02/2024")
    (tmp_path / "frames").mkdir()
    for number in (1, 2, 4, 5):
        Image.fromarray(FRAMES[number]).save(tmp_path / "frames" / f"{number:06}.png")
    assert_refused("a frame is missing", "crop", tmp_path / "frames", text, *out)


def test_crop_without_start_writes_private_untimed_crops(video, write_boxes, tmp_path, caplog):
    manifest = crop(video, write_boxes(*make_static_boxes(1, [1, 2])), tmp_path / "out").manifest
    assert not any(path.stat().st_mode & 0o077 for path in [manifest.parent, *manifest.parent.rglob("[!.]*")])
    assert [sample.time for sample in read_source(manifest).samples] == [None, None]
    manifest.write_text(manifest.read_text().replace(",1,,", ",1,0.100,"))
    assert [sample.time for sample in read_source(manifest).samples] == [None, None]
    assert not caplog.messages


@pytest.mark.parametrize(
    ("box_format", "box"),
    [("ltrb", (12, 16, 36, 48)), ("cxcywh", (24, 32, 24, 32)), ("yolo", (0.25, 0.5, 0.25, 0.5))],
)
def test_read_boxes_converts_each_format(write_boxes, box_format, box):
    read = read_boxes(
        write_boxes(*make_static_boxes(1, [3], box)), (96, 64), BoxOptions(box_format, first_frame=0, stride=2)
    )
    assert (read.frames.tolist(), read.corners.tolist()) == ([7], [[12, 16, 36, 48]])


def test_read_boxes_refuses_corners_without_format(write_boxes):
    with pytest.raises(CMAEError, match="`box_format='ltrb'`"):
        read_boxes(write_boxes(*((frame, 1, 9 * frame, 20, 9 * frame + 12, 50) for frame in range(1, 9))), (960, 640))


def test_read_boxes_reads_ultralytics_labels(tmp_path):
    (tmp_path / "door_2.txt").write_text("0 0.25 0.5 0.25 0.5 0.9 7\n2 0.5 0.5 0.2 0.2 0.9 8\n0 0.5 0.5 0.2 0.2 0.3\n")
    (tmp_path / "yard_1.txt").write_text("0 0.5 0.5 0.2 0.2 9\n")
    read = read_boxes(tmp_path, (96, 64), video_name="door")
    assert (read.frames.tolist(), read.tracks.tolist(), read.corners.tolist()) == ([2], [7], [[12, 16, 36, 48]])


def test_read_boxes_keeps_visible_people_of_mot_ground_truth(tmp_path):
    (tmp_path / "seqinfo.ini").touch()
    (path := tmp_path / "gt" / "gt.txt").parent.mkdir()
    path.write_text("1,1,31,21,12,30,1,1,0.9\n1,2,51,21,12,30,1,3,1\n1,3,71,21,12,30,1,1,0.1\n")
    assert read_boxes(path, (96, 64)).corners.tolist() == [[30, 20, 42, 50]]


def test_read_boxes_matches_frames_to_file_numbers(write_boxes):
    assert read_boxes(
        write_boxes(*make_static_boxes(1, [61])), (96, 64), file_numbers=range(60, 70)
    ).frames.tolist() == [2]
    with pytest.raises(CMAEError, match="`first_frame=60` or"):
        read_boxes(write_boxes(*make_static_boxes(1, [61])), (96, 64), file_numbers=range(60, 160))


def test_crop_splits_reused_id_and_skips_hidden_person(video, write_boxes, tmp_path):
    path = write_boxes(*make_static_boxes(1, [1, 2, 39]), *make_static_boxes(2, [1], (12, 22, 8, 20)))
    samples = read_source(crop(video, path, tmp_path / "out", fps=1).manifest).samples
    assert [sample.track for sample in samples if "000001" not in sample.key] == ["1", "1part2"]
    assert "2" not in [sample.track for sample in samples]


@pytest.mark.parametrize("name", ["joined.ts", "reordered.avi"])
def test_open_video_times_are_evenly_spaced(tmp_path, name):
    path = write_video(tmp_path / name, [FRAMES[0]] * 20, "libx264", "yuv420p")
    if name == "joined.ts":
        path.write_bytes(path.read_bytes() * 2)
    np.testing.assert_allclose(np.diff([frame.seconds for frame in open_video(path).frames]), 0.1, atol=1e-3)


def test_open_video_accepts_longer_audio(tmp_path):
    with av.open(tmp_path / "sound.mkv", "w") as container:
        stream, audio = container.add_stream("mpeg4", 10), container.add_stream("pcm_s16le", 8000, layout="mono")
        stream.cctx.height, stream.cctx.width = 64, 96
        for frame in FRAMES[:10]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
        for index in range(50):
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 800), np.int16), layout="mono")
            samples.sample_rate, samples.pts = 8000, 800 * index
            container.mux(audio.encode(samples))
    assert len(list(open_video(tmp_path / "sound.mkv").frames)) == 10


def test_open_video_starts_at_first_keyframe(tmp_path):
    frames = np.tile(FRAMES[:1], (300, 1, 1, 1))
    with av.open(write_video(tmp_path / "whole.ts", frames, "libx264", "yuv420p")) as source:
        packets = list(source.demux(video=0))
    (tmp_path / "late.h264").write_bytes(b"".join(map(bytes, packets[4:])))
    expected_count = len(frames) - max(index for index, packet in enumerate(packets) if packet.is_keyframe)
    assert len(list(open_video(tmp_path / "late.h264").frames)) == expected_count > 0


def test_crop_keeps_foreign_manifest(video, write_boxes, tmp_path):
    (tmp_path / "manifest.csv").write_text("path,pid\na.png,ann\n")
    with pytest.raises(CMAEError, match="is not a manifest written by"):
        crop(video, write_boxes(*make_static_boxes(1, [1])), tmp_path)
    assert (tmp_path / "manifest.csv").read_text() == "path,pid\na.png,ann\n"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_crop_adds_nothing_after_failure(video, write_boxes, tmp_path, monkeypatch, error):
    path = write_boxes(*make_static_boxes(1, [1, 2]))
    manifest = crop(video, path, tmp_path / "out").manifest
    expected = manifest.read_bytes(), sorted(tmp_path.rglob("*"))

    def raise_error(*_):
        raise error

    monkeypatch.setattr(csv.DictWriter, "writerows", raise_error)
    with pytest.raises((KeyboardInterrupt, CMAEError)):
        crop(video, path, tmp_path / "out", camera="yard")
    assert (manifest.read_bytes(), sorted(tmp_path.rglob("*"))) == expected


@pytest.mark.parametrize("trailing_cells", ["(1)", "\N{MINUS SIGN}1", "-1,checked"])
def test_read_boxes_reads_class_before_non_numeric_cell(write_boxes, trailing_cells):
    rows = (1, 7, 10, 20, 12, 30, 0.9, 0, trailing_cells), (1, 8, 50, 20, 12, 30, 0.9, 2, trailing_cells)
    assert read_boxes(write_boxes(*rows), (96, 64)).tracks.tolist() == [7]


def test_read_boxes_reads_thousands_point_beside_decimal_comma(tmp_path):
    (tmp_path / "boxes.txt").write_text("1;7;1.100;20;12;30;0,9\n")
    assert read_boxes(tmp_path / "boxes.txt", (1920, 1080)).corners.tolist() == [[1100, 20, 1112, 50]]


@pytest.mark.parametrize("start", [None, "2024-05-01T09:30:00Z"])
def test_crop_records_first_and_last_box_of_each_track(video, write_boxes, tmp_path, caplog, start):
    boxes = write_boxes(*make_static_boxes(1, range(3, 22)), *make_static_boxes(2, range(20, 45), (60, 20, 12, 30)))
    samples = read_source(crop(video, boxes, tmp_path / "out", start=start, per_track=1).manifest).samples
    assert get_frame_numbers(samples) == [12, 32]
    assert [sample.frame_span for sample in samples] == [(str(video), 3, 21), (str(video), 20, 40)]
    times = [time and round(time - 1714555800, 3) for s in samples for time in (s.start_time, s.end_time)]
    assert times == ([0.2, 2.0, 1.9, 3.9] if start else [None] * 4)
    assert not caplog.messages


def test_crop_adds_to_manifest_without_span_columns(video, write_boxes, tmp_path):
    boxes = write_boxes(*make_static_boxes(1, range(1, 41)))
    manifest = crop(video, boxes, tmp_path / "out", per_track=2).manifest
    manifest.write_text("".join(",".join(line.split(",")[:6]) + "\n" for line in manifest.read_text().splitlines()))
    crop(video, boxes, tmp_path / "out", camera="yard", per_track=1)
    assert [sample.frame_span[1:] for sample in read_source(manifest).samples] == [(11, 31), (11, 31), (1, 40)]
