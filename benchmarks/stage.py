"""The torchreid stage with default settings: python benchmarks/stage.py [PART...]

`market` and `speed` need Market-1501: set CMAE_REID_MARKET to a torchreid data root that holds it.
CMAE_REID_SPLITS is the number of splits of the small sets, 3 by default.
"""

import io
import os
import sys
import time
from contextlib import redirect_stdout
from functools import partial

import numpy as np
import torch
import torchreid
from common import OSNET, ROOT, SCRATCH, SHARED, load_cuhk03, main, measure_cost, print_header, print_row

from cmae_reid.metrics import evaluate_distances
from cmae_reid_torchreid import CMAEStage, load_weights, register
from cmae_reid_torchreid.ranking import Ranking, SplitFeatures
from cmae_reid_torchreid.train import train

SPLITS = int(os.environ.get("CMAE_REID_SPLITS", 3))
REFINE_STEPS = 1300
VIPER = "viper_x8", "viper_mlr"
MARKET_OSNET = SHARED / "models" / "osnet_x0_25_market1501.pth"


def get_market_root() -> str:
    return os.environ.get("CMAE_REID_MARKET") or sys.exit("Set CMAE_REID_MARKET to the directory above market1501/.")


def run_stage(config: str, *arguments: object) -> dict:
    common = "--config-file", f"torchreid/{config}", "data.workers", 0, "data.save_dir", SCRATCH
    with redirect_stdout(io.StringIO()):
        return train([str(argument) for argument in (*common, *arguments)])


def run_splits(config: str, *arguments: object) -> list[dict]:
    return [run_stage(config, "--root", ROOT, "data.split_id", split, *arguments) for split in range(SPLITS)]


def format_change(runs: list[dict], target: str, metric: str = "rank1") -> str:
    before, after = (
        np.mean([run[target][method].to_percentages()[metric] for run in runs]) for method in ("none", "cmae")
    )
    return f"{before:.1f} → {after:.1f}"


def market() -> None:
    print_header("Market-1501, before → after", "Rank-1", "mAP", "Lost rank-1 won back")
    targets = "market1501_x8", "market1501_mlr", "market1501"
    flags = "--root", get_market_root(), "-s", "market1501", "-t", *targets
    results = run_stage("adapt_viper_x8", *flags, "model.load_weights", MARKET_OSNET)
    sharp = results["market1501"]["none"].rank(1)
    for target in targets:
        before, after = (results[target][method].rank(1) for method in ("none", "cmae"))
        share = f"{(after - before) / (sharp - before):.1%}" if before < sharp else ""
        print_row(f"`{target}`", format_change([results], target), format_change([results], target, "map"), share)


def refined() -> None:
    """Market-1501 at scale 8, with gradient steps after the closed form. Sharp images never meet an adapter."""
    flags, start_time = ("--root", get_market_root(), "-s", "market1501", "-t", "market1501_x8"), time.perf_counter()
    results = run_stage("adapt_viper_x8", *flags, "model.load_weights", MARKET_OSNET, "cmae.refine_steps", REFINE_STEPS)
    print_header("Steps", "Rank-1", "mAP", "Minutes for the whole test")
    changes = (format_change([results], "market1501_x8", metric) for metric in ("rank1", "map"))
    print_row(REFINE_STEPS, *changes, (time.perf_counter() - start_time) / 60)


def caviar() -> None:
    print_header(f"`caviar`, {SPLITS} split(s), before → after", "Rank-1", "mAP")
    for weights in (MARKET_OSNET, OSNET):
        runs = run_splits("adapt_viper_x8", "-s", "caviar", "-t", "caviar", "model.load_weights", weights)
        print_row(f"`{weights.stem}`", format_change(runs, "caviar"), format_change(runs, "caviar", "map"))


def frozen() -> None:
    print_header(f"Frozen, {SPLITS} split(s), rank-1 before → after", *VIPER)
    runs = run_splits("adapt_viper_x8", "-t", *VIPER, "model.load_weights", OSNET)
    print_row(f"`{OSNET.stem}`", *(format_change(runs, target) for target in VIPER))


def fine_tuned() -> None:
    print_header(f"Fine-tuned on `viper_mlr`, {SPLITS} split(s), rank-1 before → after", *VIPER)
    runs = run_splits("train_viper_mlr", "-t", *VIPER, "model.load_weights", OSNET)
    print_row(f"`{OSNET.stem}`", *(format_change(runs, target) for target in VIPER))


def speed() -> None:
    """Processor time, so that the ratio holds on a busy machine."""
    print_header("Testing `osnet_x0_25`", "torchreid's engine", "With the stage on", "Ratio")
    register()
    for root, name in ((ROOT, "viper_x8"), (get_market_root(), "market1501_x8")):
        with redirect_stdout(io.StringIO()):
            data = torchreid.data.ImageDataManager(root, name, workers=0, batch_size_test=16)  # Its fastest batch.
            model = torchreid.models.build_model("osnet_x0_25", data.num_train_pids, pretrained=False)
            load_weights(model, MARKET_OSNET)
            stock = torchreid.engine.ImageSoftmaxEngine(data, model, None)
            times = []
            for engine in (stock, CMAEStage().attach(stock)):
                start = time.process_time()
                engine.run(str(SCRATCH), test_only=True)
                times.append(time.process_time() - start)
        print_row(f"`{name}`", *(f"{seconds:.0f} s" for seconds in times), f"{times[0] / times[1]:.2f}×")


def rerank() -> None:
    """On CUHK03's embeddings. Past 14,097 rows they are repeated with a little noise, and torchreid is not run."""
    print_header("Re-ranking, images", "torchreid", "Ours", "Ratio", "mAP: torchreid, ours")
    data, rng = load_cuhk03(), np.random.default_rng(0)
    for count in (12, 3_000, 14_097, 56_388):
        picked = np.arange(count) % len(data.high)
        rows = data.high[picked]
        if count > len(data.high):
            rows += 0.3 * rows.std() * rng.standard_normal(rows.shape, np.float32)
        is_query = np.arange(count) % 8 == 0
        query, gallery = (
            SplitFeatures(rows[m], [], data.pid[picked[m]], data.camid[picked[m]]) for m in (is_query, ~is_query)
        )
        found: list[float] = []
        seconds, memory = measure_cost(partial(_rerank_with_plugin, query, gallery, found))
        if count > len(data.high):
            print_row(f"{count:,}", "", f"{seconds:.1f} s, {memory:,.0f} MB", "", "")
        elif count > 12:  # The first round only compiles.
            peer_seconds, peer_memory = measure_cost(partial(_rerank_with_torchreid, query, gallery, found))
            cells = f"{peer_seconds:.1f} s, {peer_memory:,.0f} MB", f"{seconds:.1f} s, {memory:,.0f} MB"
            print_row(f"{count:,}", *cells, f"{peer_seconds / seconds:.1f}×", f"{found[1]:.3f}, {found[0]:.3f}")


def _rerank_with_plugin(query: SplitFeatures, gallery: SplitFeatures, found: list[float]) -> None:
    found.append(100 * Ranking(query, gallery, rerank=True).compute_scores().mean_ap)


def _rerank_with_torchreid(query: SplitFeatures, gallery: SplitFeatures, found: list[float]) -> None:
    """With our scoring, which is far faster than torchreid's."""
    queries, entries = torch.tensor(query.features), torch.tensor(gallery.features)
    pairs = (queries, entries), (queries, queries), (entries, entries)
    distances = torchreid.utils.re_ranking(*(torchreid.metrics.compute_distance_matrix(*p).numpy() for p in pairs))
    found.append(100 * evaluate_distances(distances, query.pids, gallery.pids, query.camids, gallery.camids).mean_ap)


if __name__ == "__main__":
    main(market, refined, caviar, frozen, fine_tuned, speed, rerank)
