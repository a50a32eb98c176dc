"""The columns of a manifest or a feature file that give a track's extent: its first and last time and frame."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from cmae_reid.data.labels import parse_label
from cmae_reid.data.samples import Sample
from cmae_reid.data.times import is_absolute_time, parse_time
from cmae_reid.errors import InputError

SPAN_NAMES = {
    "start": ("start", "starttime", "starttimes"),
    "end": ("end", "endtime", "endtimes"),
    "video": ("video", "videos"),
    "frame": ("frame", "frames"),
    "firstframe": ("firstframe", "firstframes"),
    "lastframe": ("lastframe", "lastframes"),
}
_FRAME_COLUMNS = "frame", "firstframe", "lastframe"


def find_unrelated_columns(cells: Mapping[str, Collection[str]]) -> set[str]:
    """Return the keys of `cells` that are in `SPAN_NAMES` but hold something else, such as offsets in a video.

    `start` and `end` are read only as a pair of absolute times, and frame numbers only together with `video`.
    """
    names = cells.keys() & SPAN_NAMES.keys()
    time_columns = {name for name in names & {"start", "end"} if _is_blank_or_has_match(cells[name], is_absolute_time)}
    frame_columns = {name for name in names & {*_FRAME_COLUMNS} if _is_blank_or_has_match(cells[name], str.isdecimal)}
    used = time_columns if len(time_columns) == 2 else set()
    if "video" in names and frame_columns:
        used |= {"video", *frame_columns}
    return names - used


def parse_span(sample: Sample, record: Mapping[str, str]) -> Sample:
    """Return `sample` with the times and frames in `record`, whose keys are those of `SPAN_NAMES`."""
    start, end = (
        parse_time(text) if (text := parse_label(record.get(name, ""))) else None for name in ("start", "end")
    )
    if start is not None and end is not None and end < start:
        raise InputError(f"end is {record['end']!r}, which is before start, {record['start']!r}.")
    frame, first, last = (_parse_frame_number(record.get(name, "")) for name in _FRAME_COLUMNS)
    if first is not None and last is not None and last < first:
        raise InputError(f"last_frame is {last}, which is before first_frame, {first}.")
    video, frames = parse_label(record.get("video", "")), [value for value in (frame, first, last) if value is not None]
    frame_span = (video, min(frames), max(frames)) if video and frames else None
    return replace(sample, start_time=start, end_time=end, frame_span=frame_span)


def merge_frame_spans(samples: Sequence[Sample]) -> list[Sample]:
    """Return the samples, each with the `frame_span` that covers all of its track's samples in that video."""
    spans: dict[tuple[str | None, str, str], tuple[str, int, int]] = {}
    for sample in samples:
        if sample.frame_span and sample.track is not None:
            video, first, last = sample.frame_span
            _, lowest, highest = spans.get((sample.camid, sample.track, video), sample.frame_span)
            spans[sample.camid, sample.track, video] = video, min(first, lowest), max(last, highest)
    return [
        replace(sample, frame_span=spans[sample.camid, sample.track, sample.frame_span[0]])
        if sample.frame_span and sample.track is not None
        else sample
        for sample in samples
    ]


def _is_blank_or_has_match(cells: Collection[str], predicate: Callable[[str], bool]) -> bool:
    values = [value for cell in set(cells) if (value := parse_label(cell))]
    return not values or any(map(predicate, values))


def _parse_frame_number(cell: str) -> int | None:
    if (text := parse_label(cell)) is None:
        return None
    if not text.isdecimal() or len(text) > 18:
        raise InputError(f"the frame number {cell!r} is not a non-negative 64-bit integer.")
    return int(text)
