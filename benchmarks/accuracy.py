"""The shipped configs over three seeds: python benchmarks/accuracy.py [PART...]"""

import numpy as np
from common import ROOT, SCRATCH, SEEDS, YUNET, main, print_header, print_row

from cmae_reid.metrics import METRIC_TITLES
from cmae_reid.workflows.run import run

RANKING = "rank1", "rank5", "rank10", "rank20", "map"
KINSHIP = "auc_all_pairs", "auc", "rank1", "rank10"


def print_results_table(
    config: str, *overrides: str, metrics: tuple[str, ...] = RANKING, seeds: tuple[int, ...] = SEEDS
) -> None:
    """Means over all the trials of all the seeds, with the first metric's deviation between trials."""
    runs = [run(config, ROOT, SCRATCH, [f"protocol.seed={seed}", *overrides])["methods"] for seed in seeds]
    print_header(
        " ".join([config, *(override for override in overrides if "detector" not in override)]),
        *map(METRIC_TITLES.get, metrics),
    )
    for name in runs[0]:
        first, *rest = (np.concatenate([methods[name][metric]["trials"] for methods in runs]) for metric in metrics)
        print_row(name, f"{first.mean():.1f} ± {first.std():.1f}", *map(np.mean, rest))


def viper() -> None:
    for config in ("viper_x8", "viper_mlr"):
        print_results_table(config, "baselines=[none, xqda]")


def caviar() -> None:
    for labels in ("none", "tracks", "all"):
        print_results_table("caviar", f"protocol.labels={labels}", "protocol.trials=4")


def deep() -> None:
    for config in ("viper_x8_deep", "viper_mlr_deep"):
        print_results_table(config, "baselines=[xqda]")
    print_results_table("kinface_deep", f"features.detector={YUNET}", "baselines=[xqda, no_bridge]", metrics=KINSHIP)


def kinship() -> None:
    """On the folds of benchmarks/paper, which has the paper's method."""
    print_results_table("kinface", f"features.detector={YUNET}", metrics=KINSHIP, seeds=SEEDS[:1])


def paper_baselines() -> None:
    """The image branch and the quick baselines of the paper's config, on the first five splits of benchmarks/paper."""
    descriptor_rows = [f"{{name: {name}_xqda, method: xqda, descriptors: [{name}]}}" for name in ("lomo", "gog")]
    baselines = f"baselines=[none, cca, xqda, {', '.join(descriptor_rows)}]"
    print_results_table("paper/viper_x8", "patches=null", baselines, "protocol.trials=5", seeds=SEEDS[:1])


def paper() -> None:
    print_results_table("paper/viper_x8", seeds=SEEDS[:1])
    for scale in (4, 2):
        print_results_table(f"paper/viper_x{scale}", "baselines=[]", "protocol.trials=4", seeds=SEEDS[:1])
    plain = "model.bands=1", "model.hubness=0"  # XQDA as its authors ran it.
    print_results_table(
        "viper_x8", "dataset.scale=1", "features.descriptors=[lomo]", "baselines=[xqda]", *plain, seeds=SEEDS[:1]
    )


def ablation() -> None:
    def run_five_trials(*changes: str) -> None:
        print_results_table("viper_x8", *changes, "protocol.trials=5", seeds=SEEDS[:1])

    for change in ("model.solver=spectral", "model.unit_length=true", "model.bands=1", "model.hubness=0"):
        run_five_trials(change, "baselines=[]")
    run_five_trials("baselines=[normalised, ridge, one_encoder, no_bridge]")


if __name__ == "__main__":
    main(viper, caviar, deep, kinship, paper_baselines, paper, ablation)
