"""From the sources of `link` and `fit --site`, which may include videos, to one site of crops."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from cmae_reid.data.data_frames import InMemoryTable, SourceLike, resolve_source
from cmae_reid.data.labels import check_spellings, check_tracks, normalise_camera_name
from cmae_reid.data.samples import Source
from cmae_reid.data.sources import read_site
from cmae_reid.data.times import Time, to_timestamp
from cmae_reid.data.track_parts import split_reused_tracks
from cmae_reid.errors import EmptySourceError, InputError, format_option
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.video.inputs import VideoInput, assign_names, find_videos
from cmae_reid.workflows.config import BackboneOptions

DEFAULT_BACKBONE = "omz-0277"

type SourcesLike = SourceLike | Sequence[SourceLike]


@dataclass(frozen=True)
class VideoOptions:
    """The options that only videos take.

    Attributes:
        detector: For the videos that have no boxes. None is "omz-adas-0002".
        stride: Detect in every `stride`-th frame. Boxes are interpolated between those.
        start: The time of the first frame of each video for which no table gives one.
        scheduler: The address of a Dask cluster, whose workers take whole videos.
        device: Where a Hugging Face detector runs.
    """

    detector: StrPath | None = None
    stride: int = 1
    start: Time | None = None
    scheduler: str | None = None
    device: str = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.stride, int | np.integer) or self.stride < 1:
            raise InputError(f"{format_option('stride')} is {self.stride!r}. It must be a whole number from 1.")
        to_timestamp(self.start)  # Raises for an invalid time.
        if self.detector is not None:
            from cmae_reid.video.detection import check_detector  # It imports OpenVINO.

            check_detector(self.detector)


@dataclass(frozen=True)
class SiteSources:
    """A command's sources: its videos, and the others, which have crops or features."""

    videos: list[VideoInput]
    others: list[Path | InMemoryTable]
    layout: str | None
    paths: list[Path]
    """Every input file and directory, which no output may replace."""


@dataclass(frozen=True)
class SiteInput:
    """Sources that have been read: the samples of those that are not videos, and the videos, which are not tracked."""

    others: Source
    videos: list[VideoInput]
    options: VideoOptions


@dataclass(frozen=True)
class CollectedSamples:
    """The samples of all the sources, and a message for each damaged video."""

    site: Source
    failures: list[str]


def find_sources(source: SourcesLike, layout: str | None = None, name: str = "source") -> SiteSources:
    """Sort one source, or a list of them, into videos and others. `name` is their parameter, for messages."""
    values = list(source) if isinstance(source, list | tuple) else [source]
    if not values:
        raise InputError(f"`{name}` is an empty list. Give at least one source.")
    sources = [
        resolve_source(value, f"{name}[{index}]" if len(values) > 1 else name) for index, value in enumerate(values)
    ]
    videos, others = [], []
    for resolved in sources:
        if found := find_videos(resolved, layout):
            videos += found
        else:
            others.append(resolved)
    paths = [*sources, *(path for video in videos for path in (video.path, video.boxes))]
    return SiteSources(assign_names(videos), others, layout, [path for path in paths if isinstance(path, Path)])


def load_backbone_early(options: BackboneOptions) -> BackboneOptions:
    """Return `options` with the backbone loaded, so that a wrong one is refused before any video is tracked."""
    from cmae_reid.backbones import load_backbone

    backbone = load_backbone(options.source, options.pixels, input_size=options.input_size, device=options.device)
    return replace(options, source=backbone, pixels=None, input_size=None)


def read_sources(
    sources: SiteSources,
    options: VideoOptions = VideoOptions(),
    directory: Path | None = None,
    skips_empty: bool = False,
) -> SiteInput:
    """Read the crops or features of `sources`, and check its videos. It loads no network, and writes nothing.

    Args:
        directory: The output directory, which may have the tracks of a video that can no longer be read.
        skips_empty: Whether a source without any sample is skipped, and not refused.
    """
    sites = []
    for source in sources.others:
        with suppress(EmptySourceError) if skips_empty else nullcontext():
            sites.append(_read_other_source(source, sources.layout))
    if not sources.videos:
        if sites:
            refuse_video_options(options)
        return SiteInput(_merge_sites(sites), [], options)
    from cmae_reid.workflows.video_crops import check_videos  # It imports PyAV.

    if any(site.features is not None for site in sites):
        raise InputError("The sources mix videos with precomputed features. Give only one kind.")
    videos = _apply_start_time(sources.videos, to_timestamp(options.start))
    check_spellings((video.camid for video in videos), "camera")
    check_videos(videos, directory)
    return SiteInput(_merge_sites(sites), videos, options)


def collect_samples(site_input: SiteInput, directory: StrPath) -> CollectedSamples:
    """Return all the samples. Videos are tracked and cropped into `directory`, unless they were before."""
    if not site_input.videos:
        return CollectedSamples(site_input.others, [])
    from cmae_reid.workflows.video_crops import crop_videos  # It imports PyAV.

    options, other_samples = site_input.options, site_input.others.samples
    samples, failures = crop_videos(
        site_input.videos, Path(directory), options.detector, options.stride, options.scheduler, options.device
    )
    if shared := {(s.camid, s.track) for s in samples} & {(s.camid, s.track) for s in other_samples}:
        camid, track = min(shared)
        raise InputError(f"Camera {camid} has a track {track} in a video, and another among the crops. Rename one.")
    return CollectedSamples(Source([*other_samples, *samples]), failures)


@contextmanager
def open_site(site_input: SiteInput) -> Iterator[Source]:
    """Yield the samples of `site_input`, which must have some. Videos' crops are deleted after the block."""
    with TemporaryDirectory() as directory:
        site = collect_samples(site_input, directory).site
        check_not_empty(site)
        yield site


def check_not_empty(site: Source) -> None:
    if not len(site):
        raise InputError(f"Nobody was found in the videos. Another {format_option('detector')} may find more.")


def _read_other_source(source: Path | InMemoryTable, layout: str | None) -> Source:
    if (isinstance(source, InMemoryTable) or source.is_file()) and find_videos(source) == []:
        raise EmptySourceError(f"{source} lists no videos. Add a row for each.")
    return read_site(source, layout)


def refuse_video_options(options: VideoOptions) -> None:
    for field in fields(options):
        if field.name != "device" and getattr(options, field.name) != field.default:
            raise InputError(f"{format_option(field.name)} goes with videos, and the source has none.")


def _apply_start_time(videos: list[VideoInput], start_time: float | None) -> list[VideoInput]:
    """Return `videos`, with `start_time` for those that have none. One camera's videos cannot share it."""
    if start_time is None:
        return videos
    paths_by_camera: dict[str, Path] = {}
    for video in videos:
        camera = normalise_camera_name(video.camid or "")
        if video.start_time is None and paths_by_camera.setdefault(camera, video.path) != video.path:
            raise InputError(
                f"{paths_by_camera[camera]} and {video.path} are from one camera, so they cannot both begin at "
                f"{format_option('start')}. List them in a CSV file with the columns video, camera and start."
            )
    return [replace(video, start_time=start_time) if video.start_time is None else video for video in videos]


def _merge_sites(sites: list[Source]) -> Source:
    """Return the rows of `sites` as if one manifest listed them, so that a track may continue in another source."""
    if len(sites) <= 1:
        return sites[0] if sites else Source([])
    if len({(site.features is not None and site.features.shape[1], site.model_id) for site in sites}) > 1:
        raise InputError("The sources must all have images, or all have features of one width and one model.")
    samples = [sample for site in sites for sample in site.samples]
    key_counts = Counter(sample.key for sample in samples)
    if repeated := [key for key, count in key_counts.items() if count > 1]:
        raise InputError(f"{repeated[0]} is in two of the sources. Give each sample once.")
    check_spellings((sample.pid for sample in samples), "person")
    check_spellings((sample.camid for sample in samples), "camera")
    check_tracks(samples, "the sources")
    features = [site.features for site in sites if site.features is not None]
    return Source(split_reused_tracks(samples), np.concatenate(features) if features else None, sites[0].model_id)
