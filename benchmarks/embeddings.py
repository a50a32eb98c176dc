"""A frozen backbone's features, and few labels: python benchmarks/embeddings.py [PART...]"""

from functools import partial

import numpy as np
from common import ROOT, SEEDS, load_cuhk03, main, print_header, print_row

from cmae_reid import CMAE, evaluate
from cmae_reid.arrays import l2_normalise
from cmae_reid.data.samples import Source
from cmae_reid.datasets.public import load_viper
from cmae_reid.datasets.trials import split_in_half
from cmae_reid.evaluation.baselines import create_baseline
from cmae_reid.features.extractor import Extractor
from cmae_reid.model.adaptation import build_bridge
from cmae_reid.model.domains.features import extract_training_features, select_training_images
from cmae_reid.parallel import map_tasks

DRAWS = (21,)
PEOPLE = 0, 10, 40, 150, None
GAINS = "Gain over none, rank-1 / mAP", "Rows a set", *(f"{people} labelled" for people in PEOPLE[:-1]), "All"


def load_cuhk03_sets(low: str) -> list[tuple]:
    """Training and test (gallery, bridge, probe, gallery ids, probe ids)."""
    data = load_cuhk03()
    domains = [[(data.train == train) & (data.camid == camera) for camera in (0, 1)] for train in (True, False)]
    return [(data.high[a], getattr(data, low)[a], getattr(data, low)[b], data.pid[a], data.pid[b]) for a, b in domains]


def score_codes(model, test: tuple) -> np.ndarray:
    """Rank-1 and mAP of a model, or of the unadapted features."""
    gallery, bridge, probe, gallery_ids, probe_ids = test
    codes = (
        (model.encode_probe(probe), model.encode_gallery(gallery, bridge))
        if model
        else map(l2_normalise, (probe, gallery))
    )
    scores = evaluate(*codes, probe_ids, gallery_ids)
    return 100 * np.array([scores.cmc[0], scores.mean_ap])


def draw_identities(train: tuple, people: int | None, seed: int, rows: int | None = None) -> tuple:
    """Only so many people keep their labels. With `rows`, only so many rows of each set are kept, person by person."""
    order = np.random.default_rng(seed).permutation(np.unique(train[3]))
    turn = dict(zip(order, range(len(order)), strict=True))
    a, b = (np.argsort([turn[pid] for pid in ids], kind="stable")[:rows] for ids in train[3:])
    ids = (np.where(np.isin(ids, order[:people]), ids, None) for ids in (train[3][a], train[4][b]))
    return train[0][a], train[1][a], train[2][b], *ids


def run_trial(train: tuple, test: tuple, method: str, people: int | None, seed: int) -> np.ndarray:
    model = CMAE(random_state=seed)
    return score_codes(
        (model if method == "cmae" else create_baseline(method, model)).fit(*draw_identities(train, people, seed)), test
    )


def average_trials(job, seeds) -> np.ndarray:
    return np.mean(list(map_tasks(job, seeds, "", 2)), axis=0)


def table() -> None:
    print_header("CUHK03 embeddings, rank-1 / mAP", "Labelled people", "Scale 8", "Mixed")
    cases = [load_cuhk03_sets(low) for low in ("low_x8", "low_mixed")]
    print_row("none", "", *("{:.1f} / {:.1f}".format(*score_codes(None, test)) for _, test in cases))
    for method, people in (
        ("normalised", 0),
        ("ridge", 0),
        ("cmae", 0),
        *((m, n) for n in (40, 767) for m in ("xqda", "no_bridge", "cmae")),
    ):
        means = (average_trials(partial(run_trial, *case, method, people), SEEDS) for case in cases)
        print_row(method, people, *("{:.1f} / {:.1f}".format(*mean) for mean in means))


def compute_gains(name: str, sets, extractor: Extractor | None, all_people: tuple[int, int]) -> None:
    """`sets` gives a draw's training and test rows. `all_people` counts the people in all the rows, and in 100."""

    def compute_gain(people: int | None, rows: int | None, seed: int) -> np.ndarray:
        train, test = sets(seed)
        model = CMAE(blocks=extractor and extractor.blocks)
        model.fit(*draw_identities(train, people, seed, rows), heights=extractor and extractor.heights)
        return score_codes(model, test) - score_codes(None, test)

    for rows, available in zip((None, 100), all_people, strict=True):
        means = {n: average_trials(partial(compute_gain, n, rows), DRAWS) for n in PEOPLE if (n or 0) <= available}
        print_row(name, rows or "all", *("{:+.1f} / {:+.1f}".format(*means[n]) if n in means else "" for n in PEOPLE))


def never_worse_cuhk03() -> None:
    print_header(*GAINS)
    for name, low in (("not degraded", "high"), ("mixed", "low_mixed"), ("scale 8", "low_x8")):
        compute_gains(f"CUHK03, {name}", lambda _, low=low: load_cuhk03_sets(low), None, (767, 20))


def never_worse_viper() -> None:
    print_header(*GAINS)
    extractor = Extractor()
    for name, scale in (("not degraded", 1), ("scale 8", 8)):
        trial = load_viper(ROOT, [scale]).get_trial(
            0
        )  # The bridge rule is the same for any people, as there is one scale.
        domains = Source([*trial.train_gallery, *trial.gallery]), Source([*trial.train_probes, *trial.probes])
        rule = build_bridge(select_training_images(*domains, extractor), scale)
        rows = extract_training_features(*domains, extractor, rule).training

        def select_sets(seed: int, rows=rows) -> list[tuple]:
            return [
                (rows.gallery[i], rows.bridges[0][i], rows.probe[i], i, i)
                for i in vars(split_in_half(632, seed, 0)).values()
            ]

        compute_gains(f"VIPeR, {name}", select_sets, extractor, (316, 100))


if __name__ == "__main__":
    main(table, never_worse_cuhk03, never_worse_viper)
