"""The fit of a site, from samples to `Matcher`. `fit --site`, `link` and the torchreid stage call `fit_site`."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from cmae_reid import tuning
from cmae_reid.arrays import compute_sharp_area, find_small_images, sample_indices
from cmae_reid.data.feedback import Constraints, Feedback
from cmae_reid.data.samples import CameraFunction, Source, check_readable, group_by_track, map_images, measure_areas
from cmae_reid.data.track_parts import cut_marked_tracks
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError, format_option
from cmae_reid.features.extractor import Extractor
from cmae_reid.linking.linker import TrackLinker
from cmae_reid.model.adaptation import TrainingImages, build_bridge, check_refinement, fit_adapters, lower_precision
from cmae_reid.model.fit_options import MAX_FEATURE_BYTES, RECALL_PROBE_COUNT, FitOptions, FitResult
from cmae_reid.model.matcher import Matcher
from cmae_reid.model.site.self_training import SiteFit, fit_site_encoders
from cmae_reid.model.site.training.options import check_training_options, compute_default_size, estimate_epoch_seconds
from cmae_reid.model.site.training.validation import (
    MIN_COMPARED_PEOPLE,
    compare_models,
    count_comparable_people,
    encode_held_out,
    select_held_out_tracks,
)
from cmae_reid.model.site.training_filter import create_training_filter

log = logging.getLogger(__name__)

MIN_TRACKS = 2


@dataclass(frozen=True)
class SiteInputs:
    """The validated arguments of `fit_site`. `areas` has each image's pixel count, and is empty for features."""

    site: Source
    tracks: Tracks
    areas: np.ndarray
    constraints: Constraints
    options: FitOptions
    use_times: bool
    dim: int | None


@dataclass(frozen=True)
class SiteModel:
    """An adapted extractor, the site's (samples, width) features from it, and the encoders, which took `seconds`."""

    extractor: Extractor | None
    features: np.ndarray
    fit: SiteFit
    seconds: float


def fit_site(
    site: Source,
    extractor: Extractor | None,
    options: FitOptions = FitOptions(),
    feedback: Feedback = Feedback(),
    use_times: bool = True,
    dim: int | None = None,
) -> FitResult:
    """Fit one encoder for each camera. Tracks, times and labels are used where the samples have them.

    Args:
        site: Images or precomputed features, each with its camera.
        extractor: None for precomputed features.
        use_times: Whether to learn transit times, and to link with them.
        dim: The maximum number of learnt values in a code.
    """
    backbone = extractor.backbone if extractor else None
    check_refinement(backbone, options.refine_steps)
    check_training_options(options, backbone)
    if extractor and backbone:
        extractor = extractor.with_backbone(backbone.with_stripes(tuning.SITE_STRIPES))
    site = prepare_site(site, feedback)
    areas = np.empty(0)
    if extractor:
        site = _limit_samples(site, feedback, MAX_FEATURE_BYTES // (4 * extractor.width))
        site, areas = measure_areas(site, options.skip_unreadable)
    tracks = Tracks.from_samples(site.samples)
    _check_track_count(tracks)

    inputs = SiteInputs(site, tracks, areas, feedback.resolve_pairs(tracks), options, use_times, dim)
    if extractor and options.epochs:
        model = _fit_with_training(inputs, extractor)
    else:
        model = _fit_closed_form(inputs, extractor)
    extractor, features, fit = model.extractor, model.features, model.fit
    encoders, link_count = fit.encoders, len(tracks) - fit.people.max() - 1
    log.info(
        f"The fit learnt from {link_count:,} trusted link(s) among {len(tracks):,} tracks, and found "
        f"{'' if fit.transit_times else 'no '}transit times."
    )

    # Keep mixtures of codes, on which a gallery calibrates its search.
    probe_codes = fit.cohort[sample_indices(len(fit.cohort), RECALL_PROBE_COUNT)]
    probe_codes = np.pad(probe_codes, [(0, 0), (0, len(encoders.hub_columns))])  # A probe's hub penalty is 0.

    used = {"hubness": tuning.SITE_HUBNESS if encoders.hubness else 0.0, "embedding_weight": encoders.embedding_weight}
    matcher = Matcher(
        encoders,
        extractor,
        probe_codes=probe_codes,
        record={"given": {}, "used": used, "details": {}},
        origin={"site": site.describe(), "cameras": ", ".join(tracks.camera_names)},
        transit_times=fit.transit_times,
        training_filter=create_training_filter(encoders.encode_probe(features, tracks.sample_cameras)),
    )
    epoch_seconds = None
    if not options.epochs and extractor and (backbone := extractor.backbone) and backbone.is_trainable:
        epoch_seconds = estimate_epoch_seconds(backbone, site, compute_sharp_area(areas, backbone.size))
    return FitResult(matcher, seconds=model.seconds, epoch_seconds=epoch_seconds)


def check_site(site: Source, feedback: Feedback, refine_steps: int = 0) -> None:
    """Raise an `InputError` for invalid tracks or feedback, or too few usable images. It needs no network."""
    prepare_site(site, feedback)
    if site.features is not None:
        return
    check_readable(site, MIN_TRACKS, "readable images")
    if refine_steps:  # A backbone's input size can only lower the sharp area, and so the number of small images.
        areas = np.array([area for area in site.read_areas() if area])
        _check_small_share(areas, float(np.quantile(areas, tuning.SHARP_QUANTILE)))


def _check_small_share(areas: np.ndarray, sharp_area: float) -> None:
    if (is_small := find_small_images(areas, sharp_area)).mean() < tuning.MIN_SIZE_SHARE:
        raise InputError(
            f"{format_option('refine_steps')} trains the adapters for small images, and this site gets none: "
            f"{is_small.sum():,} of {len(areas):,} images have at most {sharp_area / tuning.SMALL_AREA_RATIO:,.0f} "
            f"pixels, and adapters need {tuning.MIN_SIZE_SHARE:.0%}. Omit it."
        )


def prepare_site(site: Source, feedback: Feedback) -> Source:
    """Return the sorted samples, with their tracks cut where `feedback` says."""
    site = replace(site, samples=cut_marked_tracks(site.samples, feedback)).sort_samples()
    tracks = Tracks.from_samples(site.samples)
    TrackLinker().check_tracks(tracks)
    _check_track_count(tracks)
    return site


def _check_track_count(tracks: Tracks) -> None:
    if len(tracks) < MIN_TRACKS:
        raise InputError(f"The site has {len(tracks)} track(s) or untracked images. Give at least {MIN_TRACKS}.")


def _fit_closed_form(inputs: SiteInputs, extractor: Extractor | None, is_trained: bool = False) -> SiteModel:
    site, tracks, features = inputs.site, inputs.tracks, inputs.site.features
    if extractor:
        # 1. Adapt the backbone to small images, and 2. to each camera.
        extractor = _adapt_backbone(extractor, site, tracks, inputs.areas, inputs.options)
        extractor = lower_precision(extractor, site)

        # 3. Extract the embedding and the stripes.
        indices = dict(zip((sample.camid for sample in site.samples), tracks.sample_cameras.tolist(), strict=True))
        extract = CameraFunction(partial(_extract_features, extractor, indices), extractor.batch_size)
        features = map_images(extract, site.samples, scheduler=inputs.options.scheduler)
    assert features is not None

    # 4. Fit the encoders on the tracks and their links.
    start_time, features = time.perf_counter(), np.asarray(features, np.float32)
    blocks = extractor.blocks if extractor else [features.shape[1]]
    has_embedding = extractor is None or extractor.backbone is not None
    fit = fit_site_encoders(
        features, blocks, tracks, inputs.constraints, inputs.use_times, has_embedding, inputs.dim, is_trained
    )
    return SiteModel(extractor, features, fit, time.perf_counter() - start_time)


def _fit_with_training(inputs: SiteInputs, extractor: Extractor) -> SiteModel:
    """Return the closed form on a trained backbone or, unless held-out people favour that, on the original."""
    from cmae_reid.backbones.loading import parse_input_size  # These import OpenVINO and torch.
    from cmae_reid.model.site.training.loop import train_backbone
    from cmae_reid.model.site.training.network import resize_backbone
    from cmae_reid.model.site.training.trainer import TrainingSite

    tracks, options, backbone = inputs.tracks, inputs.options, extractor.backbone
    assert backbone
    size = compute_default_size(backbone.size, compute_sharp_area(inputs.areas, backbone.size))
    is_given = options.train_size is not None
    resized = resize_backbone(backbone, parse_input_size(options.train_size or size), is_required=is_given)

    # 1. Link with the original backbone, and hold some of those people out.
    closed_form = _fit_closed_form(inputs, extractor)
    people = closed_form.fit.people
    is_held_out = select_held_out_tracks(people, options.seed)
    if count_comparable_people(people, tracks, is_held_out) < MIN_COMPARED_PEOPLE:
        log.warning(
            f"The backbone was not trained: of the {people.max() + 1:,} linked people, too few have several images to "
            "check the result on held-out ones."
        )
        return closed_form

    # 2. Train on the others, and 3. fit the closed form again, with adapters for the new weights.
    training_site = TrainingSite(tracks, inputs.constraints, inputs.use_times, people, is_held_out)
    trained_backbone, snapshot_path = train_backbone(resized, inputs.site, training_site, options)
    trained = _fit_closed_form(inputs, extractor.with_backbone(trained_backbone), is_trained=True)

    # 4. Compare the two models.
    result = compare_models(
        *(encode_held_out(model.fit, model.features, tracks, is_held_out) for model in (closed_form, trained))
    )
    snapshot_path.unlink(missing_ok=True)
    figures = (
        f"On {result.person_count:,} held-out people, mAP is {100 * result.closed_form_map:.1f} before training and "
        f"{100 * result.trained_map:.1f} after it, with a standard error of {100 * result.standard_error:.1f}."
    )
    if result.favours_training:
        log.info(f"{figures} The model has the trained backbone.")
        return trained
    log.warning(f"{figures} That is no significant gain, so the model keeps the original backbone.")
    return closed_form


def _extract_features(
    extractor: Extractor, camera_indices: dict[str | None, int], images: list[np.ndarray], camids: Sequence[str | None]
) -> np.ndarray:
    return extractor(images, cameras=np.array([camera_indices[camid] for camid in camids], np.int64))


def _limit_samples(site: Source, feedback: Feedback, max_count: int) -> Source:
    """Return at most about `max_count` samples: fewer of each track, and then the latest tracks.

    Tracks from one period share more identities than a random sample, which is used only if there are no times.
    """
    if len(site) <= max_count:
        return site
    groups, tracks = group_by_track(site.samples), Tracks.from_samples(site.samples)
    constraints = feedback.resolve_pairs(tracks)
    per_track = max(tuning.MIN_SAMPLED_CROPS, max_count // len(groups))
    track_count = int(max_count / np.mean([min(len(rows), per_track) for rows in groups]))
    latest = np.argsort(-tracks.times, kind="stable")[:track_count]
    if np.isnan(tracks.times).all():
        latest = sample_indices(len(groups), len(latest))
    rows = []
    for track in np.union1d(latest, np.concatenate([constraints.same, constraints.different])):
        rows += [groups[track][index] for index in sample_indices(len(groups[track]), per_track)]
    log.info(f"Over the memory limit: sampling {len(rows):,} of {len(site):,} images.")
    return site.subset(sorted(rows))


def _adapt_backbone(
    extractor: Extractor, site: Source, tracks: Tracks, areas: np.ndarray, options: FitOptions
) -> Extractor:
    """Fit size adapters, with the sharp images as gallery and the small ones as probes, and then camera adapters."""
    if extractor.backbone is None or not options.adapt:
        return extractor
    from cmae_reid.model.site.camera_statistics import fit_camera_adapters  # It imports OpenVINO.

    sharp_area = compute_sharp_area(areas, extractor.backbone.size)
    if options.refine_steps:
        _check_small_share(areas, sharp_area)
    is_small = find_small_images(areas, sharp_area)
    if is_small.mean() >= tuning.MIN_SIZE_SHARE:
        sharp, small = site.subset(np.flatnonzero(~is_small)), site.subset(np.flatnonzero(is_small))
        images = TrainingImages(sharp, small, areas[~is_small], areas[is_small])
        extractor = fit_adapters(extractor, images, build_bridge(images), options.refine_steps)
    assert extractor.backbone
    max_adapted_area = max((adapter_set.limit for adapter_set in extractor.backbone.sets), default=0)
    rows = np.flatnonzero(areas > max_adapted_area)
    return extractor.with_backbone(fit_camera_adapters(extractor.backbone, site.samples, tracks, rows))
