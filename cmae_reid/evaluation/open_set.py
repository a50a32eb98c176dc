"""Open-set evaluation of a threshold: some people are enrolled, and the others' probes are impostors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cmae_reid.data.samples import Sample
from cmae_reid.errors import InputError, format_option
from cmae_reid.gallery.gallery import Gallery
from cmae_reid.gallery.search import SearchRequest, search_samples
from cmae_reid.metrics import OPEN_SET_TITLES
from cmae_reid.model.matcher import Matcher

DRAW_COUNT = 10
HIT_COUNT = 20  # A true match that ranks lower counts as missed.
CURVE_RATES = np.geomspace(0.001, 1, 61)


@dataclass(frozen=True)
class OpenSetResult:
    """Fractions of searches, from 0 to 1, over all draws.

    Attributes:
        false_match_rate: Of impostors' searches, those with an accepted entry.
        true_match_rate: Of enrolled people's searches, those with an accepted entry of that person.
        expected_true_match_rate: The mean rate that the search results predicted, or None.
        best_true_match_rate: The rate at the oracle threshold for the requested false match rate.
        curve: The oracle rate at each of CURVE_RATES.
    """

    enrolled_count: int
    false_match_rate: float
    true_match_rate: float
    expected_true_match_rate: float | None
    best_true_match_rate: float
    curve: np.ndarray

    def to_percentages(self) -> dict[str, float | None]:
        """Return the rates as results.json holds them."""
        return {name: None if (rate := getattr(self, name)) is None else 100 * rate for name in OPEN_SET_TITLES}


def measure_open_set(
    matcher: Matcher,
    gallery: Sequence[Sample],
    gallery_codes: np.ndarray,
    probes: Sequence[Sample],
    probe_codes: np.ndarray,
    groups: Sequence[list[int]],
    rate: float,
    enrolled_count: int | None = None,
    seed: int = 0,
    *,
    gallery_areas: Sequence[int | None] | None = None,
    probe_areas: Sequence[int | None] | None = None,
) -> OpenSetResult:
    """Search as `search` does, with each of `groups` of probes, in galleries of `enrolled_count` random people.

    By default half of the people in both domains are enrolled, with those who have no probe. Where cameras are known,
    a search excludes the probe's camera. The areas are each image's number of pixels, which select the evidence for
    the expected rate.
    """
    groups = [rows for rows in groups if probes[rows[0]].pid is not None]
    enrolled_pids, probe_pids = ({sample.pid for sample in domain if sample.pid} for domain in (gallery, probes))
    people = sorted(enrolled_pids & probe_pids)
    enrolled_count = enrolled_count or len(people) // 2
    if not 0 < enrolled_count < len(people):
        raise InputError(
            f"{format_option('false_match_rate')} needs more labelled people in both domains, so that some can be "
            "impostors."
        )
    other_cameras = all(sample.camid is not None for sample in (*gallery, *probes))
    request = SearchRequest(HIT_COUNT, false_match_rate=rate, other_cameras=other_cameras)

    impostor_margins, true_margins, expectations = [], [], []
    for draw in range(DRAW_COUNT):
        absent = set(np.random.default_rng([seed, draw]).permutation(people)[enrolled_count:].tolist())
        rows = [row for row, sample in enumerate(gallery) if sample.pid is not None and sample.pid not in absent]
        areas = None if gallery_areas is None else [gallery_areas[row] for row in rows]
        watch_list = _create_gallery(matcher, [gallery[row] for row in rows], gallery_codes[rows], areas)
        cameras_by_pid: dict[str | None, set[str | None]] = {}
        for row in rows:
            cameras_by_pid.setdefault(gallery[row].pid, set()).add(gallery[row].camid)
        answers = search_samples(watch_list, matcher, probe_codes, probes, groups, request, probe_areas)
        for group, answer in zip(groups, answers, strict=True):
            # Scores differ from this margin by the same constant in one draw, so it orders the searches as they do.
            probe, scale = probes[group[0]], np.linalg.norm(probe_codes[group].mean(axis=0))
            margins = [(answer["threshold"] ** 2 - hit["distance"] ** 2) / scale for hit in answer["matches"]]
            if probe.pid not in cameras_by_pid:
                impostor_margins.append(max(margins, default=-np.inf))
            elif not other_cameras or cameras_by_pid[probe.pid] != {probe.camid}:
                own = [
                    margin for margin, hit in zip(margins, answer["matches"], strict=True) if hit["pid"] == probe.pid
                ]
                true_margins.append(max(own, default=-np.inf))
                expectations += [answer["true_match_rate"]] if "true_match_rate" in answer else []

    cutoffs = np.quantile(impostor_margins, 1 - np.append(CURVE_RATES, rate), method="higher")
    *curve, best = (float(np.mean(np.array(true_margins) > cutoff)) for cutoff in cutoffs)
    measured = (float(np.mean(np.array(margins) > 0)) for margins in (impostor_margins, true_margins))
    expected = float(np.mean(expectations)) if expectations else None
    return OpenSetResult(len(cameras_by_pid), next(measured), next(measured), expected, best, np.array(curve))


def _create_gallery(matcher: Matcher, samples: Sequence[Sample], codes: np.ndarray, areas: object) -> Gallery:
    gallery = Gallery(matcher.dim)
    pids, camids, tracks = ([getattr(sample, name) for sample in samples] for name in ("pid", "camid", "track"))
    gallery.add(np.asarray(codes), list(map(str, range(len(samples)))), pids, camids, tracks, areas=areas)
    return gallery
