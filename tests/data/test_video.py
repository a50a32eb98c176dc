"""Frame times and truncation in the formats that recorders write."""

from fractions import Fraction

import av
import numpy as np
import pytest

from cmae_reid.video.decoding import CorruptVideoError, open_video

FPS, FRAME_COUNT = 10, 20


def write_video(path, codec="libx264", frame_indices=range(FRAME_COUNT), audio_codec=None, time_base=None):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, FPS)
        stream.cctx.height, stream.cctx.width = 64, 96
        stream.cctx.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if time_base:
            stream.time_base = time_base
        audio = audio_codec and container.add_stream(audio_codec, 44100, layout="mono")
        for index in frame_indices:
            pixels = np.random.default_rng(index).integers(0, 256, (64, 96, 3), np.uint8)
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = index, Fraction(1, FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 88200), np.int16), layout="mono")
            samples.sample_rate, samples.pts = 44100, 0
            container.mux([*audio.encode(samples), *audio.encode()])
    return path


def read_seconds(path, fps=None):
    return [frame.seconds for frame in open_video(path, fps).frames]


def test_raw_stream_is_timed_by_its_own_frame_rate(tmp_path):
    path = write_video(tmp_path / "raw.h264")
    assert read_seconds(path) == pytest.approx(np.arange(FRAME_COUNT) / FPS)
    assert open_video(path).fps == FPS


def test_raw_stream_without_frame_rate_has_no_times(tmp_path):
    path = write_video(tmp_path / "raw.mjpeg", "mjpeg")
    assert read_seconds(path) == [None] * FRAME_COUNT
    assert read_seconds(path, fps=4)[2] == 0.5


@pytest.mark.parametrize(
    ("first_indices", "has_restart"), [((6000, 0), True), ((0, 400_000), True), ((954_420, 954_440), False)]
)
def test_joined_transport_streams_are_timed_continuously(tmp_path, caplog, first_indices, has_restart):
    """The last pair is one recording across the 33-bit wrap."""
    parts = [write_video(tmp_path / "part.ts", "mpeg4", range(i, i + FRAME_COUNT)).read_bytes() for i in first_indices]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    assert read_seconds(tmp_path / "joined.ts") == pytest.approx(np.arange(2 * FRAME_COUNT) / FPS, abs=1e-3)
    assert ("first at frame 21" in caplog.text) == has_restart


def test_pause_in_transport_stream_is_kept(tmp_path):
    path = write_video(tmp_path / "paused.ts", "mpeg4", [*range(10), *range(600, 610)])
    assert read_seconds(path)[10] == pytest.approx(60)


@pytest.mark.parametrize(
    "options",
    [
        {"codec": "mpeg4", "audio_codec": "mp3"},
        {"frame_indices": [*range(10), *range(20, 30)], "audio_codec": "pcm_s16le"},
        {"time_base": Fraction(1, 600)},
    ],
    ids=["audio delay", "dropped frames", "fine time base"],
)
def test_only_incomplete_avi_is_truncated(tmp_path, options):
    path = write_video(tmp_path / "video.avi", **options)
    assert len(read_seconds(path)) == FRAME_COUNT
    content = path.read_bytes()
    first_half = content[: len(content) // 2]
    for damaged in (first_half, first_half.ljust(len(content), b"\0")):
        path.write_bytes(damaged)
        with pytest.raises(CorruptVideoError, match="truncated"):
            read_seconds(path)
