"""`link`: grouping a site's tracks into people."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np

from cmae_reid.data.data_frames import create_data_frame, list_paths
from cmae_reid.data.feedback import TrackName
from cmae_reid.data.times import Time
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError, format_option
from cmae_reid.linking.assignments import PersonCount
from cmae_reid.linking.linker import Links
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.matcher import Matcher
from cmae_reid.people.batches import Batch
from cmae_reid.people.retention import exclude_erased, exclude_expired
from cmae_reid.people.state import LinkOptions
from cmae_reid.people.table import COLUMNS
from cmae_reid.people.views import SiteView
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.video.extra import require_video_extra
from cmae_reid.workflows.config import BackboneOptions
from cmae_reid.workflows.matcher_provider import MatcherProvider, create_matcher_provider
from cmae_reid.workflows.site_writer import SiteWriter
from cmae_reid.workflows.video_site import (
    SiteSources,
    SourcesLike,
    VideoOptions,
    check_not_empty,
    collect_samples,
    find_sources,
    read_sources,
)

if TYPE_CHECKING:
    import pandas

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LinkResult:
    """The result of `link`. With `append`, it has all the stored tracks.

    Attributes:
        people: The person's number, under each track's camera and name.
        scores: The probability of that assignment.
        person_count: The estimated number of people, with its range.
        failures: A message for each image that could not be read.
        video_failures: A message for each video that is damaged, or could not be rendered.
        matcher: The model that was given, fitted on the source or stored. None if a run had no tracks to encode.
    """

    people: dict[TrackName, int]
    scores: dict[TrackName, float]
    person_count: PersonCount
    links: Links
    failures: list[str]
    video_failures: list[str]
    matcher: Matcher | None = field(repr=False, compare=False)
    view: SiteView = field(repr=False, compare=False)

    def to_pandas(self) -> pandas.DataFrame:
        """Return a row for each track, with the columns of people.csv. `start` and `end` are timestamps in UTC."""
        rows = list(map(self.view.get_row, range(len(self.people))))
        return create_data_frame(rows, COLUMNS, ["start", "end"]).astype({"visit": "Int64"})


def link(
    source: SourcesLike | None = None,
    out: StrPath | None = None,
    *,
    model: StrPath | Matcher | None = None,
    backbone: object = None,
    layout: str | None = None,
    feedback: StrPath | None = None,
    transit_times: bool | None = None,
    min_probability: float | None = None,
    visit_gap: float | None = None,
    append: bool = False,
    keep_days: float | None = None,
    remove_person: int | Sequence[int] = (),
    epochs: int = 0,
    train_size: str | None = None,
    detector: StrPath | None = None,
    stride: int = 1,
    start: Time | None = None,
    render: bool = False,
    scheduler: str | None = None,
    pixels: str | None = None,
    input_size: str | None = None,
    device: str = "auto",
) -> LinkResult:
    """Link a site's tracks into people. With the directory `out`, write the people, their visits and the flows.

    People keep the numbers that they have in `out`, and added columns of people.csv are kept. The marks in
    `out`/feedback.csv are obeyed. Without `append`, the tracks that have been deleted from `source` are erased.

    Args:
        source: A directory, a manifest, a file of features, a DataFrame or a dict of columns, with cameras and any
            tracks, times and people. Or a video, a directory of videos or a table of them. Or a list of those.
        model: A `Matcher` or its file. Give this or `backbone`, which for videos is "omz-0277" by default.
        backbone: As for `fit`. A model is first fitted on `source`, and saved in any `out` as site.cmae.
        feedback: A further CSV file of pairs of tracks that are the same person, or different people.
        transit_times: Whether to use the delays between cameras, if the times support them. True by default.
        min_probability: The least probability of a link, 0.5 by default. A higher one trades recall for precision.
        visit_gap: The minutes for which a person must be unseen for their visit to end, 30 by default.
        append: Add the tracks of `source`, if any, to those in `out`. Its model and its options are the defaults.
        keep_days: Delete the tracks that are older. `math.inf` stops that.
        remove_person: The numbers of people to erase from `out`. It takes no `source`.
        epochs, train_size: With `backbone`, as for `fit`.
        detector: For videos without boxes: "omz-adas-0002" by default, an OpenVINO .xml or "hf://OWNER/REPOSITORY".
        stride: Detect people in every `stride`-th frame.
        start: The time of the first frame of each video for which no table gives one.
        render: Write `out`/videos/NAME.mp4, with people's numbers drawn.
        scheduler: The address of a Dask cluster, whose workers track whole videos.
    """
    options = LinkOptions(min_probability, transit_times, visit_gap, keep_days)
    if removed_people := np.ravel(remove_person).tolist():
        if source is not None or append or model is not None or backbone is not None or options != LinkOptions():
            raise InputError(f"{format_option('remove_person')} goes with {format_option('out')} alone.")
        return _remove_people(out, removed_people)
    if append and out is None:
        raise InputError(f"{format_option('append')} needs {format_option('out')}, which keeps the tracks.")
    if source is None and not append:
        raise InputError(f"Give a source, {format_option('append')} or {format_option('remove_person')}.")
    sources = SiteSources([], [], layout, []) if source is None else find_sources(source, layout)
    video_options = VideoOptions(detector, stride, start, scheduler, device)
    if render:
        _check_rendering(sources, out, append)
    backbone_options = BackboneOptions(backbone, pixels, input_size, device)
    fit_options = FitOptions(skip_unreadable=True, epochs=epochs, train_size=train_size)

    with closing(SiteWriter(None if out is None else Path(out), device)) as writer, ExitStack() as stack:
        # 1. Check the input before any network is loaded, and the model before any video is tracked.
        writer.check_outputs(list_paths(*sources.paths, model, feedback))
        extra_feedback = writer.read_extra_feedback(feedback)
        site_input = read_sources(sources, video_options, writer.directory, skips_empty=append)
        provider = create_matcher_provider(model, backbone_options, fit_options, sources, writer, append)

        # 2. Track the videos. A run that is refused creates no directory, so the lock of a new one comes later.
        if sources.videos or (writer.directory and writer.directory.exists()):
            stack.enter_context(writer.lock_site())
        directory = out or stack.enter_context(TemporaryDirectory())
        collected = collect_samples(site_input, directory)
        if not append:
            check_not_empty(collected.site)
        if source is not None:
            log.info(f"Site: {collected.site.describe()}.")
        batch = Batch.from_source(collected.site)
        writer.check_batch(batch, extra_feedback, is_whole_source=not append)

        # 3. Link and store the tracks, and 4. write the views.
        stack.enter_context(writer.lock_site())
        options.update_settings(writer.settings, uses_defaults=not append)
        writer.set_extra_feedback(extra_feedback, keeps_other_files=append)
        failures = (_append_batch if append else _replace_tracks)(batch, provider, writer)
        view = writer.read_view()
        writer.write_views(view, None if append else Tracks.from_samples(batch.samples).names, provider.fitted, render)
        return _create_result(view, writer, failures, collected.failures)


def _create_result(view: SiteView, writer: SiteWriter, failures: list[str], video_failures: list[str]) -> LinkResult:
    for line in view.format_summary():
        log.info(line)
    people, scores, links = view.numbers_by_name, {record.name: record.score for record in view.records}, view.links
    video_failures = video_failures + writer.video_failures
    return LinkResult(people, scores, links.person_count, links, failures, video_failures, writer.loaded_matcher, view)


def _remove_people(out: StrPath | None, numbers: list[int]) -> LinkResult:
    if out is None or not Path(out).is_dir():
        raise InputError(f"{format_option('remove_person')} needs the {format_option('out')} of an earlier `link`.")
    with closing(SiteWriter(Path(out))) as writer, writer.lock_site():
        writer.check_outputs([])
        track_count = writer.remove_people(numbers)
        log.info(f"Erased {track_count:,} track(s) of person {', '.join(map(str, numbers))}. They stay out.")
        return _create_result(writer.read_view(), writer, [], [])


def _check_rendering(sources: SiteSources, out: StrPath | None, append: bool) -> None:
    if not (sources.videos or append) or out is None:
        raise InputError(f"{format_option('render')} needs videos as the source, and {format_option('out')}.")
    require_video_extra("Rendering")


def _replace_tracks(batch: Batch, provider: MatcherProvider, writer: SiteWriter) -> list[str]:
    writer.settings.latest_time = 0
    batch = exclude_expired(exclude_erased(batch, writer.state)[0], writer.settings)
    marks = writer.read_marks()
    return writer.replace_tracks(batch, provider.get_matcher(batch, marks, writer.settings.transit_times), marks)


def _append_batch(batch: Batch, provider: MatcherProvider, writer: SiteWriter) -> list[str]:
    if provider.matcher:
        writer.use_model(provider.matcher, set(batch.digests))
    elif not writer.state.gallery.has_model and len(admitted := exclude_erased(batch, writer.state)[0]):
        writer.use_model(provider.get_matcher(admitted, writer.read_marks(), writer.settings.transit_times))
    return writer.append_tracks(batch)[1]
