"""Verdicts and stated true-match rates: python benchmarks/verdicts.py [PART...]

Each row searches one list for its enrolled people, at each of RATES and SEEDS. The worst error is that of any stated
rate from the share of all those searches that accepted the right person.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress

import numpy as np
from common import BACKBONES, ROOT, SEEDS, load_cuhk03, main, print_header, print_row

from cmae_reid import CMAE, Gallery, Matcher
from cmae_reid.arrays import count_pixels
from cmae_reid.backbones import load_backbone
from cmae_reid.data.degrade import degrade_sample
from cmae_reid.data.samples import Sample, Source
from cmae_reid.features.cache import FeatureCache
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.site.fit import fit_site

RATES = 0.05, 0.3
TRAINING_PEOPLE, ENROLLED_PEOPLE = 300, 400


@dataclass(frozen=True)
class Rows:
    """Codes with their labels. `areas` is None for precomputed features."""

    codes: np.ndarray
    pids: np.ndarray
    camids: np.ndarray
    tracks: np.ndarray
    areas: np.ndarray | None = None

    def __getitem__(self, mask: np.ndarray) -> Rows:
        return Rows(*(None if column is None else column[mask] for column in vars(self).values()))

    def replace_codes(self, mask: np.ndarray, other: Rows) -> Rows:
        return replace(self, codes=np.where(mask[:, None], other.codes, self.codes))


@dataclass(frozen=True)
class Scenario:
    name: str
    matcher: Matcher
    entries: Rows
    probes: Rows
    other_cameras: bool = True
    by_track: bool = False


def measure_scenario(scenario: Scenario) -> Iterator[tuple[float, float, float]]:
    """Yield, for each rate: the found share, the worst error or NaN, and the share of "no match"."""
    entries, probes, gallery = scenario.entries, scenario.probes, Gallery(scenario.matcher.dim)
    keys = map(str, range(len(entries.codes)))
    gallery.add(entries.codes, keys, entries.pids, entries.camids, entries.tracks, areas=entries.areas)
    gallery.attach(replace(scenario.matcher, extractor=None))
    camid = probes.camids[0]
    options = {
        "probe_camid": camid,
        "probe_areas": probes.areas,
        "own_camid": camid if scenario.other_cameras else None,
    }
    pids = np.array(list(dict.fromkeys(probes.pids))) if scenario.by_track else probes.pids
    tracks = probes.pids if scenario.by_track else None
    for rate in RATES:
        hits = gallery.search(probes.codes, 50, tracks=tracks, false_match_rate=rate, **options)
        is_found = (hits.accepted & (hits.pids == pids.astype(str)[:, None])).any(axis=1)
        stated_rates = hits.true_match_rates[~np.isnan(hits.true_match_rates)]
        errors = abs(stated_rates - is_found.mean())
        yield is_found.mean(), max(errors, default=np.nan), np.mean(hits.verdicts == "no match")


def print_scenarios(scenarios: Iterator[Scenario]) -> None:
    results = defaultdict(list)
    for scenario in scenarios:
        results[scenario.name] += measure_scenario(scenario)
    print_header("Scenario", "Found", "Runs that state a rate", "Worst error", 'Most "no match" for enrolled people')
    for name, runs in results.items():
        found, errors, rejected = 100 * np.array(runs).T
        errors = errors[~np.isnan(errors)]
        worst_error = errors.max() if len(errors) else ""
        found_range = f"{found.min():.0f} to {found.max():.0f}"
        print_row(name, found_range, f"{len(errors)} of {len(runs)}", worst_error, rejected.max())


def draw_cuhk03_people(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's person's rank in a random order, and the row's index among that person's rows of its camera."""
    data, counts = load_cuhk03(), defaultdict(int)
    people = np.unique(data.pid, return_inverse=True)[1]
    shots = []
    for view in zip(people, data.camid, strict=True):
        shots.append(counts[view])
        counts[view] += 1
    return np.random.default_rng(seed).permutation(people.max() + 1)[people], np.array(shots)


def select_cuhk03(features: np.ndarray, mask: np.ndarray, is_labelled: bool) -> Source:
    data = load_cuhk03()
    labels = zip(data.pid[mask].astype(str).tolist(), data.camid[mask].astype(str).tolist(), strict=True)
    samples = [Sample(str(row), pid if is_labelled else None, camid, pid) for row, (pid, camid) in enumerate(labels)]
    return Source(samples, features[mask])


def list_site_scenarios(seed: int) -> Iterator[Scenario]:
    data, (ranks, shots) = load_cuhk03(), draw_cuhk03_people(seed)
    is_first, is_second, is_late = data.camid == 0, data.camid == 1, shots >= 3
    is_training = (ranks < TRAINING_PEOPLE) & (is_first | ~is_late)
    matcher = fit_site(select_cuhk03(data.high, is_training, False), None).matcher

    def encode_rows(encode, features: np.ndarray) -> Rows:
        return Rows(np.asarray(encode(features, camid=data.camid)), data.pid, data.camid, data.pid)

    entries, tiny_entries = (encode_rows(matcher.encode_gallery, rows) for rows in (data.high, data.low_x8))
    probes, small, tiny = (encode_rows(matcher.encode_probe, rows) for rows in (data.high, data.low_mixed, data.low_x8))
    is_enrolled = (ranks >= TRAINING_PEOPLE) & (ranks < TRAINING_PEOPLE + ENROLLED_PEOPLE)
    is_entry, is_probe = is_enrolled & (is_first | ~is_late), is_enrolled & is_second & is_late
    both, sharp = entries[is_entry], probes[is_probe]
    yield Scenario("Both cameras, other cameras only", matcher, both, sharp)
    yield Scenario("Both cameras, tracks as probes", matcher, both, sharp, by_track=True)
    yield Scenario("Both cameras, all searched", matcher, both, sharp, other_cameras=False)
    for count in (30, 100):
        is_listed = ranks < TRAINING_PEOPLE + count
        yield Scenario(
            f"Both cameras, {count} people", matcher, entries[is_entry & is_listed], probes[is_probe & is_listed]
        )
    is_returning = (ranks < TRAINING_PEOPLE) & is_second & is_late
    yield Scenario("The fit's own tracks enrolled", matcher, entries[is_training], probes[is_returning])

    fragments = replace(entries, tracks=2 * data.pid + (shots >= 2))[is_enrolled & is_first & (shots < 4)]
    yield Scenario("One camera, probes from another", matcher, fragments, sharp)
    same_camera = probes[is_enrolled & is_first & (shots == 4)]
    yield Scenario("One camera, probes from it", matcher, fragments, same_camera, other_cameras=False)
    yield Scenario("Probes shrunk by 2 to 4", matcher, both, small[is_probe])
    yield Scenario("Probes shrunk by 8", matcher, both, tiny[is_probe])
    yield Scenario(
        "A fifth of the probes shrunk by 8", matcher, both, probes.replace_codes(ranks % 5 == 0, tiny)[is_probe]
    )
    is_sparse = ranks % 3 > 0
    single = entries[is_entry & (~is_sparse | (is_first & (shots == 0)))]
    yield Scenario("Two thirds enrolled by one image", matcher, single, sharp)
    blurred = entries.replace_codes(is_sparse, tiny_entries)[is_entry & (~is_sparse | is_first)]
    yield Scenario("Two thirds enrolled shrunk by 8", matcher, blurred, sharp)


def list_two_domain_scenarios(seed: int) -> Iterator[Scenario]:
    data, (ranks, shots) = load_cuhk03(), draw_cuhk03_people(seed)
    is_first, is_second, is_training = data.camid == 0, data.camid == 1, ranks < TRAINING_PEOPLE
    gallery, bridge = (select_cuhk03(rows, is_training & is_first, True) for rows in (data.high, data.low_mixed))
    far = select_cuhk03(data.low_mixed, is_training & is_second & (shots < 4), True)
    matcher = fit_matchers(gallery, far, None, [CMAE()], FitOptions(bridge=bridge))[0].matcher

    def encode_rows(encode, features: np.ndarray) -> Rows:
        return Rows(np.asarray(encode(features)), data.pid, data.camid, data.pid)

    entries, tiny_entries = (encode_rows(matcher.encode_gallery, rows) for rows in (data.high, data.low_x8))
    probes, tiny = (encode_rows(matcher.encode_probe, rows) for rows in (data.low_mixed, data.low_x8))
    is_enrolled, is_listed = (~is_training & (ranks < TRAINING_PEOPLE + count) for count in (ENROLLED_PEOPLE, 50))
    is_entry, is_probe = is_enrolled & is_first, is_enrolled & is_second
    yield Scenario("As in the fit", matcher, entries[is_entry], probes[is_probe])
    yield Scenario("Tracks as probes", matcher, entries[is_entry], probes[is_probe], by_track=True)
    yield Scenario("50 people", matcher, entries[is_entry & is_listed], probes[is_probe & is_listed])
    yield Scenario("One image each", matcher, entries[is_entry & (shots == 0)], probes[is_probe])
    returning = probes[is_training & is_second & (shots == 4)]
    yield Scenario("The fit's own people enrolled", matcher, entries[is_training & is_first], returning)
    yield Scenario("Probes shrunk by 8", matcher, entries[is_entry], tiny[is_probe])
    yield Scenario("Entries shrunk by 8", matcher, tiny_entries[is_entry], probes[is_probe])


def list_image_scenarios(seeds: Sequence[int]) -> Iterator[Scenario]:
    """PKU-Reid. Half of the second camera's orientations are entries, and the others are probes."""
    paths = sorted(ROOT.glob("pku_reid/images/*.png"))
    pids, camids, shots = np.array([path.stem.split("_") for path in paths]).astype(int).T
    samples = [
        Sample(str(path), None, str(camid), str(pid)) for path, pid, camid in zip(paths, pids, camids, strict=True)
    ]
    extractor = Extractor([], backbone=load_backbone(BACKBONES["OSNet, MSMT17"]))
    for seed in seeds:
        rng = np.random.default_rng(seed)
        is_training = np.isin(pids, rng.permutation(np.unique(pids))[:14])
        is_late = np.array([rng.permutation(8) < 4 for _ in range(pids.max() + 1)])[pids, shots - 1] & (camids == 2)
        matcher = fit_site(Source([samples[row] for row in np.flatnonzero(is_training)]), extractor).matcher

        def encode_rows(encode, mask: np.ndarray, scale: int = 1) -> Rows:
            images = [degrade_sample(samples[row], scale).read() for row in np.flatnonzero(mask)]
            codes, areas = np.asarray(encode(images, camid=camids[mask])), np.array(list(map(count_pixels, images)))
            return Rows(codes, pids[mask], camids[mask], pids[mask], areas)

        entries = encode_rows(matcher.encode_gallery, ~is_training & ~is_late)
        probes = encode_rows(matcher.encode_probe, ~is_training & is_late)
        yield Scenario("Both cameras", matcher, entries, probes)
        yield Scenario("Tracks as probes", matcher, entries, probes, by_track=True)
        yield Scenario("One camera, probes from another", matcher, entries[entries.camids == 1], probes)
        yield Scenario(
            "Probes shrunk by 4", matcher, entries, encode_rows(matcher.encode_probe, ~is_training & is_late, 4)
        )


def list_far_camera_scenarios(seeds: Sequence[int]) -> Iterator[Scenario]:
    """PKU-Reid with its second camera shrunk by 4. A model of two domains is fitted on half of the people."""
    paths = sorted(ROOT.glob("pku_reid/images/*.png"))
    pids, camids, _ = np.array([path.stem.split("_") for path in paths]).astype(int).T
    samples = [Sample(str(path), str(pid), str(camid)) for path, pid, camid in zip(paths, pids, camids, strict=True)]
    samples = [degrade_sample(sample, 4) if sample.camid == "2" else sample for sample in samples]
    areas = np.array([count_pixels(sample.read()) for sample in samples])
    extractor = Extractor([], backbone=load_backbone(BACKBONES["omz-0277"]), cache=FeatureCache())
    for seed in seeds:
        is_training = np.isin(pids, np.random.default_rng(seed).permutation(np.unique(pids))[:37])
        near, far = (Source(list(compress(samples, is_training & (camids == camid)))) for camid in (1, 2))
        matcher = fit_matchers(near, far, extractor, [CMAE()], FitOptions(adapt=False))[0].matcher
        entries, probes = (
            Rows(np.asarray(encode(list(compress(samples, mask)))), pids[mask], camids[mask], pids[mask], areas[mask])
            for encode, mask in (
                (matcher.encode_gallery, ~is_training & (camids == 1)),
                (matcher.encode_probe, ~is_training & (camids == 2)),
            )
        )
        yield Scenario("Two domains, probes shrunk by 4 as in the fit", matcher, entries, probes)


def site() -> None:
    print_scenarios(scenario for seed in SEEDS for scenario in list_site_scenarios(seed))


def two_domains() -> None:
    print_scenarios(scenario for seed in SEEDS for scenario in list_two_domain_scenarios(seed))


def images() -> None:
    print_scenarios(chain(list_image_scenarios(SEEDS), list_far_camera_scenarios(SEEDS)))


if __name__ == "__main__":
    main(site, two_domains, images)
