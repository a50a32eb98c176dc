"""The config of `run` and `fit`, and the extractor and the benchmark that it describes."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from cmae_reid.config_files import Section, read_settings
from cmae_reid.data.degrade import validate_scales
from cmae_reid.data.images import read_image
from cmae_reid.data.samples import Source
from cmae_reid.data.sources import read_gallery_and_probes
from cmae_reid.datasets.faces import FaceAligner
from cmae_reid.datasets.public import load_caviar, load_market1501, load_ub_kinface, load_viper
from cmae_reid.datasets.synthetic import load_synthetic
from cmae_reid.datasets.trials import Benchmark, Supervision, create_cross_resolution_benchmark, split_by_identity
from cmae_reid.devices import resolve_device
from cmae_reid.errors import InputError, format_option, validate_settings
from cmae_reid.estimator.hyperparameters import Parameters
from cmae_reid.features.extractor import DEFAULT_DESCRIPTORS, Extractor, Spec

if TYPE_CHECKING:
    from cmae_reid.features.cache import FeatureCache

log = logging.getLogger(__name__)

Specs = list[str | dict[str, Any]]
MAX_TRIALS = 1000
RUN_FEATURE_KEYS = "features.detector", "features.cropped", "features.cache_gb"


class Dataset(Section):
    name: Literal["viper", "caviar", "market1501", "ub_kinface", "synthetic", "own"] = "own"
    scale: float | list[float] | None = None
    gallery: str | None = None
    probes: str | None = None
    manifest: str | None = None
    layout: str | None = None


class Features(Section):
    descriptors: Specs = Field(default_factory=lambda: list[Any](DEFAULT_DESCRIPTORS))
    backbone: str | None = None
    pixels: str | None = None
    input_size: str | None = None
    portable: bool = False
    detector: str | None = None
    cropped: bool = False
    cache_gb: NonNegativeFloat = 2.0


class Patches(Section):
    model: Parameters = Parameters(solver="paper", alpha=1.0, lambda1=1.4, lambda2=0.4, dim=150)
    weight: NonNegativeFloat | Annotated[list[NonNegativeFloat], Field(min_length=1)] = 1.0
    shortlist: Annotated[int, Field(ge=2)] = 500


class Baseline(Section):
    name: str
    method: str
    descriptors: Specs | None = None


class Protocol(Section):
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] = 10
    seed: NonNegativeInt = 0
    labels: Supervision = "all"


class FitConfig(Section):
    features: Features = Features()
    model: Parameters = Parameters()


class RunConfig(FitConfig):
    dataset: Dataset
    patches: Patches | None = None
    baselines: list[str | Baseline] = ["none", "xqda"]
    protocol: Protocol = Protocol()


def _parse_overrides(overrides: Iterable[str]) -> list[tuple[str, str]]:
    pairs = [override.partition("=") for override in overrides]
    if bare := [key for key, equals, _ in pairs if not equals]:
        raise InputError(f"{bare[0]} has no value. Write key=value, as in model.dim=128.")
    return [(key, value) for key, _, value in pairs]


def load_config(name: str | Path, overrides: Iterable[str] = ()) -> RunConfig:
    """Load the config of `run`. Overrides are written key=value, as in protocol.trials=3."""
    return validate_settings(RunConfig, read_settings(name, _parse_overrides(overrides)), name)


def load_fit_config(name: str | Path | None, overrides: Iterable[str] = ()) -> FitConfig:
    """The features and the model for `fit`. The sections that only `run` uses are skipped in the file.

    An override of such a key is refused, as it would have no effect.
    """
    pairs, run_sections = _parse_overrides(overrides), RunConfig.model_fields.keys() - FitConfig.model_fields.keys()
    for key, _ in pairs:
        if key in RUN_FEATURE_KEYS or key.partition(".")[0] in run_sections - {"patches"}:
            raise InputError(f"{key} is a setting of `run`, and has no effect on `fit`. Omit it.")
    settings = read_settings(name, pairs)
    if settings.get("patches"):
        raise InputError(f"{name} has a patch branch, which a saved model cannot hold. Add patches=null.")
    for section in run_sections:
        settings.pop(section, None)
    return validate_settings(FitConfig, settings, name or "The settings")


@dataclass(frozen=True)
class BackboneOptions:
    """The arguments of `load_backbone`. `source` may be None."""

    source: Any = None
    pixels: str | None = None
    input_size: str | None = None
    device: str = "auto"


def make_extractor(
    descriptors: Sequence[Spec], options: BackboneOptions, portable: bool, cache: FeatureCache | None = None
) -> Extractor:
    """Create the extractor from a config's `features` section or the options of `fit`, and log its device."""
    backbone = None
    if options.source is not None:
        from cmae_reid.backbones import load_backbone

        backbone = load_backbone(options.source, options.pixels, input_size=options.input_size, device=options.device)
    elif portable or options.pixels or options.input_size:
        option = format_option("portable" if portable else "pixels" if options.pixels else "input_size")
        raise InputError(
            f"{option} needs a backbone. Give {format_option('backbone')}, or features.backbone in a config."
        )
    elif options.device != "auto":
        resolve_device(options.device)
    extractor = Extractor([] if portable else descriptors, backbone=backbone, cache=cache).to_device(options.device)
    log.info(f"Device: {extractor.device}.")
    return extractor


def make_site_extractor(
    site: Source, descriptors: Sequence[Spec] | None, options: BackboneOptions, cache: FeatureCache | None = None
) -> Extractor | None:
    """Return None for precomputed features. Beside a backbone, descriptors are used only if they are given."""
    if site.features is None:
        default_descriptors = DEFAULT_DESCRIPTORS if options.source is None else ()
        return make_extractor(default_descriptors if descriptors is None else descriptors, options, False, cache)
    if options.source is not None or options.pixels or options.input_size:
        raise InputError(
            f"{format_option('backbone')}, {format_option('pixels')} and {format_option('input_size')} go with images, "
            "and these are precomputed features."
        )
    return None


OWN_TITLE, OWN_NOTE = "Your own images", "In each trial, half of the labelled people train and the others are tested."


def open_benchmark(config: RunConfig, root: Path | None) -> Benchmark:
    dataset, seed = config.dataset, config.protocol.seed
    if dataset.name == "own":
        return _open_custom_benchmark(dataset, root, seed)
    if dataset.gallery or dataset.probes or dataset.manifest or dataset.layout:
        raise InputError(f"dataset.gallery, probes, manifest and layout are for your own images, not {dataset.name}.")
    if (dataset.scale is None) != (dataset.name in ("caviar", "ub_kinface")):
        raise InputError("dataset.scale has no meaning for caviar and ub_kinface, and the other data sets need it.")
    if dataset.name == "synthetic":
        return load_synthetic(validate_scales(dataset.scale), seed)
    if root is None:
        raise InputError(f"Give {format_option('root')}, the directory that holds {dataset.name}.")
    if dataset.name == "caviar":
        return load_caviar(root, seed)
    if dataset.name == "ub_kinface":
        features = config.features
        return load_ub_kinface(root, read_image if features.cropped else cache(FaceAligner(features.detector)), seed)
    return {"viper": load_viper, "market1501": load_market1501}[dataset.name](
        root, validate_scales(dataset.scale), seed
    )


def _open_custom_benchmark(dataset: Dataset, root: Path | None, seed: int) -> Benchmark:
    """The config's paths start at `root`. With none, that is a manifest, or holds gallery/ and probes/."""
    provided = dataset.gallery, dataset.probes, dataset.manifest
    if any(provided):
        gallery, probes, manifest = (path and (root or Path()) / Path(path).expanduser() for path in provided)
    elif root is None:
        raise InputError(f"Give {format_option('root')}: a manifest, or a directory that holds gallery/ and probes/.")
    elif root.is_dir():
        gallery, probes, manifest = root / "gallery", root / "probes", None
    else:
        gallery, probes, manifest = None, None, root
    sharp, small = read_gallery_and_probes(
        gallery, probes, manifest, dataset.layout, any_sizes=dataset.scale is not None
    )
    if sharp.features is not None:
        raise InputError("run needs images. For precomputed features, use fit and then evaluate.")
    if dataset.scale is None:
        return Benchmark(OWN_TITLE, OWN_NOTE, partial(split_by_identity, sharp.samples, small.samples, seed))
    return create_cross_resolution_benchmark(
        OWN_TITLE, OWN_NOTE, sharp.samples, small.samples, validate_scales(dataset.scale), seed
    )
