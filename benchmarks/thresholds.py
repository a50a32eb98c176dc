"""The watch list: python benchmarks/thresholds.py [PART...]

Each row is ten draws of the enrolled people, searched as `search` does. `market` needs CMAE_REID_MARKET.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from common import BACKBONES, COMMAND, SCRATCH, SEEDS, main, measure_seconds, print_header, print_row, run_process
from market_site import hide_people
from site_features import get_extractor, load_market, load_small_sites

from cmae_reid import CMAE, Gallery, Matcher
from cmae_reid.data.degrade import degrade_sample
from cmae_reid.data.samples import Source, group_by_track
from cmae_reid.evaluation.open_set import measure_open_set
from cmae_reid.features.cache import FeatureCache
from cmae_reid.features.extractor import Extractor
from cmae_reid.gallery.maintenance import calibrate_if_needed
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions

HEADER = "People", "Asked", "Probes", "False matches over asked", "Found", "Best in hindsight", "Expected"
TRAINING_PEOPLE, PKU_SCALE = 20, 4
MAX_SEARCHES = 1500


def print_cells(
    names: Sequence[str], matcher: Matcher, gallery: Source, probes: Source, cells: Sequence[tuple]
) -> None:
    """Each of `cells` is a number of enrolled people and a false-match rate."""
    domains = []
    for source, encode in ((gallery, matcher.encode_gallery), (probes, matcher.encode_probe)):
        inputs = source.samples if source.features is None else source.features
        domains += [source.samples, np.asarray(encode(inputs, camid=[sample.camid for sample in source.samples]))]
    for kind, groups in (("crops", [[row] for row in range(len(probes))]), ("tracks", group_by_track(probes.samples))):
        for people, rate in cells:
            result = measure_open_set(
                matcher, *domains, groups[:: len(groups) // MAX_SEARCHES + 1], rate, people, SEEDS[0]
            )
            _, found, expected, best = result.to_percentages().values()
            ratio = f"{result.false_match_rate / rate:.2f}"
            print_row(*names, people, f"{rate:.0%}", kind, ratio, found, best, "" if expected is None else expected)


def market() -> None:
    """Every test image of an enrolled person is an entry, and a probe searches the other cameras."""
    test, matcher = load_market()
    source = Source(test.samples, test.features)
    print_header(*HEADER)
    print_cells([], matcher, source, source, [(20, 0.05), (375, 0.05), (375, 0.01)])


def two_domains() -> None:
    """CAVIAR's far camera, and PKU-Reid's second camera shrunk. The people in the fit are never enrolled."""
    print_header("Set", "Backbone", "Model", "Supervision", *HEADER)
    for name, sizes in (("CAVIAR", [20]), ("PKU-Reid", [20, 44])):
        samples = load_small_sites()[name]
        near, far = ([sample for sample in samples if sample.camid == camid] for camid in "01")
        near = [sample for sample in near if sample.pid in {probe.pid for probe in far}]
        far = far if name == "CAVIAR" else [degrade_sample(sample, PKU_SCALE) for sample in far]
        people = np.random.default_rng(SEEDS[0]).permutation(sorted({sample.pid for sample in far}))
        trained = set(people[:TRAINING_PEOPLE].tolist())
        train = [[sample for sample in domain if sample.pid in trained] for domain in (near, far)]
        test = [Source([sample for sample in domain if sample.pid not in trained]) for domain in (near, far)]
        cache = FeatureCache()
        for backbone in BACKBONES:
            fused, adapt = Extractor(backbone=get_extractor(backbone).backbone, cache=cache), True
            for model, supervision in (("default", "tracks"), ("portable", "tracks"), ("portable", "labels")):
                extractor = fused if model == "default" else Extractor([], backbone=fused.backbone, cache=cache)
                sources = (Source(hide_people(domain) if supervision == "tracks" else domain) for domain in train)
                matcher = fit_matchers(*sources, extractor, [CMAE()], FitOptions(adapt=adapt))[0].matcher
                fused, adapt = fused.with_backbone(matcher.extractor.backbone), False
                print_cells([name, backbone, model, supervision], matcher, *test, [(size, 0.05) for size in sizes])


def speed() -> None:
    """One probe against a million entries, with and without a threshold."""
    rng = np.random.default_rng(SEEDS[0])
    sharp = rng.normal(size=(2000, 256))
    model = CMAE(unit_length=True, dim=256).fit(sharp, sharp + 0.1 * rng.normal(size=sharp.shape))
    matcher = replace(Matcher(model.encoders_), probe_codes=np.asarray(model.encode_probe(sharp[:500])))
    with Gallery.open(path := SCRATCH / "million", matcher.dim) as gallery:
        for start in range(0, 1_000_000, 100_000):
            rows = np.arange(start, start + 100_000)
            features = rng.standard_normal((10_000, 256), np.float32).repeat(10, axis=0)
            features += rng.standard_normal(features.shape, np.float32)
            gallery.add(matcher.encode_gallery(features), map(str, rows), rows // 10, rows % 6)
        start_time = time.perf_counter()
        calibrate_if_needed(gallery)
        print(f"Calibrating, which `index` does once: {time.perf_counter() - start_time:.0f} s.")
    np.save(SCRATCH / "probe.npy", sharp[:1])
    probe, command = matcher.encode_probe(sharp[:1]), [*COMMAND, "search", path, SCRATCH / "probe.npy"]
    print_header("One probe", "Without a threshold", "With", "Ratio")
    with Gallery.open(path) as gallery:
        jobs = {
            "In Python, warm": (
                lambda: gallery.search(probe),
                lambda: gallery.search(probe, false_match_rate=0.01),
                12,
            ),
            "The command": (
                lambda: run_process(*command),
                lambda: run_process(*command, "--false-match-rate", 0.01),
                4,
            ),
        }
        for name, (plain, thresholded, repeats) in jobs.items():
            seconds = [measure_seconds(job, repeats) for job in (plain, thresholded)]
            print_row(name, *(f"{value:.3f} s" for value in seconds), f"{seconds[1] / seconds[0]:.2f}×")


if __name__ == "__main__":
    main(market, two_domains, speed)
