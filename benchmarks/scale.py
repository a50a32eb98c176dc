"""Large evaluations and large training sets: python benchmarks/scale.py [PART...]

The codes are those of the CUHK03 embeddings, among distractors drawn from a Gaussian with their mean and covariance.
"""

from functools import partial

import numpy as np
from common import SCRATCH, load_cuhk03, main, measure_cost, print_header, print_row

import cmae_reid
from cmae_reid import CMAE
from cmae_reid.arrays import l2_normalise
from cmae_reid.workflows.fit import fit


def draw_codes(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A gallery whose first rows are real, probes of training people to calibrate on, and probes of test people."""
    data, rng = load_cuhk03(), np.random.default_rng(0)
    near, far = data.camid == 0, data.camid == 1
    a, b = near & data.train, far & data.train
    model = CMAE(dim=256, keep=1.5)
    model.fit(data.high[a], data.low_mixed[a], data.low_mixed[b], data.pid[a], data.pid[b])
    real = np.asarray(model.encode_gallery(data.high[near], data.low_mixed[near]))
    values, axes = np.linalg.eigh(np.cov(real.T))
    mix = (axes * np.sqrt(values.clip(0))).T.astype(np.float32)
    gallery = rng.standard_normal((count, 256), np.float32) @ mix + real.mean(axis=0)
    hubs = model.encoders_.postprocessing.hubness
    gallery = l2_normalise(gallery[:, :-1] if hubs else gallery)
    if hubs:
        gallery = np.column_stack([gallery, np.sqrt(hubs.compute_penalties(gallery))])
    gallery[: len(real)] = real
    return gallery, *(np.asarray(model.encode_probe(data.low_mixed[rows])) for rows in (b, far & ~data.train))


def evaluate() -> None:
    data, (gallery, _, probes) = load_cuhk03(), draw_codes(500_000)
    people = np.full(len(gallery), -1)
    people[: np.sum(data.camid == 0)] = data.pid[data.camid == 0]
    queries = data.pid[(data.camid == 1) & ~data.train][:3368]
    print_header("Job", "Seconds", "Extra MB")
    print_row(
        "`evaluate`, 3,368 × 500,000 × 256",
        *measure_cost(lambda: cmae_reid.evaluate(probes[:3368], gallery, queries, people)),
    )


def training() -> None:
    """Synthetic features, ten rows a person, in each of the gallery, the bridge and the probes."""
    rng = np.random.default_rng(0)
    ids, mix = np.arange(200_000) // 10, rng.standard_normal((64, 2048), np.float32) / 20
    sets = rng.standard_normal((3, len(ids), 2048), np.float32)
    appearances = rng.standard_normal((ids.max() + 1, 64), np.float32) @ mix
    for rows in sets:
        rows.reshape(-1, 10, 2048)[:] += appearances[:, None]
    sets[1] = (sets[0] + sets[1]) / 2
    print_header("Job", "Seconds", "Extra MB")
    for count in (50_000, 200_000):
        print_row(
            f"`CMAE().fit`, {count:,} × 2,048",
            *measure_cost(partial(CMAE().fit, *sets[:, :count], ids[:count], ids[:count])),
        )
    for name, rows in zip(("gallery", "bridge", "probes"), sets, strict=True):
        np.savez(SCRATCH / name, features=rows, pid=ids)
    seconds, extra = measure_cost(
        lambda: fit(SCRATCH / "gallery.npz", SCRATCH / "probes.npz", bridge=SCRATCH / "bridge.npz")
    )
    print_row(
        "`cmae-reid fit` on those files, with its estimate, beyond the loaded features",
        seconds,
        extra - sets.nbytes / 1e6,
    )


if __name__ == "__main__":
    main(evaluate, training)
