"""`link`: who is who across a site's cameras."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cmae_reid.data.people import PeopleFiles, assign_person_numbers
from cmae_reid.data.samples import Source
from cmae_reid.data.sources import read_site
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError
from cmae_reid.evaluation.people_page import render_people_page
from cmae_reid.features.cache import FeatureCache
from cmae_reid.model.encoding import encode_source
from cmae_reid.model.linking import Links, link_tracks
from cmae_reid.model.matcher import Matcher
from cmae_reid.model.site_training import describe_links, fit_site
from cmae_reid.model.training import FitOptions
from cmae_reid.serialization.atomic_write import StrPath, check_output_path, is_generated_page
from cmae_reid.stores.model_files import check_model_path
from cmae_reid.workflows.config import BackboneOptions, make_site_extractor

log = logging.getLogger(__name__)

MODEL_NAME, PAGE_NAME = "site.cmae", "people.html"


@dataclass(frozen=True)
class LinkResult:
    """What `link` wrote.

    Attributes:
        people: The person's number, under each track's camera and name.
        scores: How sure that is, from 0 to 1.
        failures: A message for each image that could not be read.
    """

    people: dict[tuple[str, str], int]
    scores: dict[tuple[str, str], float]
    links: Links
    failures: list[str]


def link(
    source: StrPath,
    out: StrPath,
    *,
    model: StrPath | None = None,
    backbone: object = None,
    layout: str | None = None,
    feedback: StrPath | None = None,
    transit_times: bool = True,
    pixels: str | None = None,
    input_size: str | None = None,
    device: str = "auto",
) -> LinkResult:
    """Link a site's tracks into people, and write people.csv and people.html into the directory `out`.

    People keep the numbers that an earlier people.csv in `out` gave them, and its added columns are kept. The marks in
    `out`/feedback.csv are obeyed. Rows of either file whose track has been deleted from `source` are deleted.

    Args:
        source: A directory, a manifest or a file of features, with cameras and any tracks, times and people.
        model: A fitted model. Give this or `backbone`.
        backbone: As for `fit`. A model is first fitted on `source`, and saved in `out` as site.cmae.
        feedback: A further CSV file of pairs of tracks that are the same person, or different people.
        transit_times: Whether to use the delays between cameras, if the times support them.
    """
    if (model is None) == (backbone is None):
        raise InputError("Give either --model, or --backbone to fit one on SOURCE.")
    if model is not None and (pixels or input_size):
        raise InputError("--pixels and --input-size go with --backbone. A model has its own.")
    directory, inputs = Path(out), [source, model, feedback]
    files = PeopleFiles(directory)
    files.check_replaceable(inputs)
    check_output_path(directory / PAGE_NAME, "a page from cmae-reid", is_generated_page, inputs)
    site, extra_feedback = read_site(source, layout), files.read_extra_feedback(feedback)
    log.info(f"Site: {site.describe()}.")
    source_tracks = Tracks.from_samples(site.samples)
    marked_pairs = files.read_previous_run(source_tracks).merge_feedback(extra_feedback)
    marked_pairs.resolve_pairs(source_tracks)  # Refuses a contradiction before the work.
    if model is None:
        check_model_path(directory / MODEL_NAME, inputs)
    else:
        matcher = Matcher.load(model, device)
        matcher.log_device()

    with files.lock_run():
        if model is None:
            options = BackboneOptions(backbone, pixels, input_size, device)
            extractor = make_site_extractor(site, None, options, FeatureCache())
            matcher = fit_site(site, extractor, FitOptions(skip_unreadable=True), marked_pairs, transit_times).matcher
        site, tracks, codes, failures = _encode_tracks(matcher, site)
        links = link_tracks(codes, tracks, marked_pairs.select_tracks(tracks).resolve_pairs(tracks), transit_times)
        log.info(describe_links(links, tracks))

        # Every file in `staged.directory` replaces its namesake in one transaction.
        with files.stage_run(source_tracks) as (staged, previous):
            numbers = assign_person_numbers(links.people, tracks, previous.table.numbers)
            columns = {"person": numbers.tolist(), "score": [round(score, 3) for score in links.scores.tolist()]}
            staged.write_tracks(
                site.samples, tracks, columns, links.rivals, previous, extra_feedback.select_tracks(tracks)
            )
            (staged.directory / PAGE_NAME).write_bytes(render_people_page(site.samples, tracks, numbers, links))
            if model is None:
                matcher.save(staged.directory / MODEL_NAME)
    people, scores = (dict(zip(tracks.names, values.tolist(), strict=True)) for values in (numbers, links.scores))
    return LinkResult(people, scores, links, failures)


def _encode_tracks(matcher: Matcher, site: Source) -> tuple[Source, Tracks, np.ndarray, list[str]]:
    """Return the readable samples, their tracks, each track's (tracks, dim) sum of codes, and the failures."""
    tracks = Tracks.from_samples(site.samples)
    sums = np.zeros((len(tracks), matcher.dim), np.float32)
    readable_rows, failures = [], []
    for batch in encode_source(matcher, site, "either"):
        np.add.at(sums, tracks.sample_tracks[batch.indices], batch.values)
        readable_rows += batch.indices
        failures += batch.failures
    for failure in failures:
        log.warning(failure)
    if not readable_rows:
        raise InputError("None of the site's images could be read.")
    if not failures:
        return site, tracks, sums, failures
    kept_tracks = list(dict.fromkeys(tracks.sample_tracks[readable_rows].tolist()))
    site = site.subset(readable_rows)
    return site, Tracks.from_samples(site.samples), sums[kept_tracks], failures
