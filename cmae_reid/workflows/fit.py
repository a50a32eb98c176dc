"""`fit`: from a user's own images, or features, to a `Matcher`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cmae_reid.dask_cluster import open_cluster_pool
from cmae_reid.data.data_frames import SourceLike, create_data_frame, list_paths, resolve_source
from cmae_reid.data.degrade import validate_scales
from cmae_reid.data.feedback import Feedback
from cmae_reid.data.samples import Source
from cmae_reid.data.sources import read_bridge, read_gallery_and_probes
from cmae_reid.data.times import Time
from cmae_reid.errors import InputError, format_option
from cmae_reid.estimator.cmae import CMAE
from cmae_reid.features.extractor import DEFAULT_DESCRIPTORS, Spec, validate_spec
from cmae_reid.model.adaptation import check_refinement
from cmae_reid.model.domains.features import check_gallery_size
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.domains.fusion import check_fused_dim
from cmae_reid.model.fit_options import FitOptions, FitResult
from cmae_reid.model.site.fit import check_site, fit_site
from cmae_reid.model.site.training.options import check_training_options, format_duration
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.stores.model_files import check_model_path
from cmae_reid.workflows.config import BackboneOptions, make_extractor, make_site_extractor
from cmae_reid.workflows.video_site import (
    DEFAULT_BACKBONE,
    SiteSources,
    SourcesLike,
    VideoOptions,
    find_sources,
    load_backbone_early,
    open_site,
    read_sources,
    refuse_video_options,
)

if TYPE_CHECKING:
    import pandas

log = logging.getLogger(__name__)

SUGGESTED_EPOCHS = 8


@dataclass(frozen=True)
class FitReport(FitResult):
    """The result of `fit`: the model in `matcher`, and its cross-validated accuracy in `estimate`."""

    def to_pandas(self) -> pandas.DataFrame:
        """Return `estimate` in percent, with a row for each method. Without an estimate there are no rows."""
        methods = self.estimate.methods if self.estimate else {}
        rows = [{"method": name, **metrics} for name, metrics in methods.items()]
        return create_data_frame(rows, ["method", "rank1", "map"])


def fit(
    gallery: SourceLike | None = None,
    probes: SourceLike | None = None,
    *,
    manifest: SourceLike | None = None,
    site: SourcesLike | None = None,
    feedback: StrPath | None = None,
    layout: str | None = None,
    bridge: SourceLike | None = None,
    scale: float | Sequence[float] | None = None,
    descriptors: Sequence[Spec] | None = None,
    backbone: object = None,
    pixels: str | None = None,
    input_size: str | None = None,
    portable: bool = False,
    model: CMAE | None = None,
    scheduler: str | None = None,
    refine_steps: int = 0,
    epochs: int = 0,
    train_size: str | Sequence[int] | None = None,
    seed: int = 0,
    detector: StrPath | None = None,
    stride: int = 1,
    start: Time | None = None,
    device: str = "auto",
    out: StrPath | None = None,
) -> FitReport:
    """Fit a matcher, and log a summary of the input. The arguments are the options of `cmae-reid fit`.

    Each source may also be a DataFrame or a dict with a manifest's columns, and `path`, `image` or `features`.

    Args:
        gallery: A directory of sharp images, or a file of features.
        probes: The same from the far camera.
        manifest: A CSV file that lists both domains.
        site: In place of those, a directory, a manifest or a file of features with any number of cameras. Or
            videos, as for `link`, for which the default backbone is "omz-0277". Or a list of those.
        feedback: With `site`, a CSV file of pairs of tracks that are the same person, or different people.
        layout: What the directory levels name, as in "{camera}/{track}".
        bridge: With features: a file with those of the shrunk gallery.
        scale: What the gallery is shrunk by, if not to the probes' sizes.
        descriptors: Used beside any backbone. By default gog and stripes, or none for a site that has a backbone.
        backbone: Anything that `load_backbone` takes: a name, a file, a torch module or a `Backbone`. It gets adapters.
        pixels: The backbone's input range: "imagenet", "half", "unit", "rgb" or "bgr".
        input_size: The backbone's input size, as in "384x128", if its file does not fix or record that.
        portable: Use the backbone alone, so that the model can be exported.
        model: An unfitted `CMAE`, with any parameters that are not to be chosen.
        scheduler: The address of a Dask cluster to describe the images on.
        refine_steps: The gradient steps on the adapters, after their closed form.
        epochs: With `site`, the passes over the images in which the backbone is trained on the trusted links.
        train_size: The trained backbone's input size, as in "128x64". By default the crops' own, if that is smaller.
        seed: The seed of that training.
        detector, stride, start: With videos, as for `link`.
        device: "auto", "cpu", "cuda" or "cuda:N".
        out: The model file to write. By default nothing is written.
    """
    sources = SiteSources([], [], layout, []) if site is None else find_sources(site, layout, "site")
    video_options = VideoOptions(detector, stride, start, scheduler if sources.videos else None, device)
    if not sources.videos:
        refuse_video_options(video_options)
    elif backbone is None and descriptors is None:
        backbone = DEFAULT_BACKBONE
    if out is not None:
        check_model_path(out, list_paths(gallery, probes, manifest, *sources.paths, feedback, bridge, backbone))
    if not isinstance(model, CMAE | None):
        raise InputError(f"`model` must be an unfitted CMAE, not {type(model).__name__}.")
    check_refinement(backbone, refine_steps)
    for spec in descriptors or ():
        validate_spec(spec)
    backbone_options = BackboneOptions(backbone, pixels, input_size, device)
    options = FitOptions(scale, skip_unreadable=True, scheduler=scheduler, refine_steps=refine_steps)
    options = replace(options, epochs=epochs, train_size=train_size, seed=seed)
    if epochs and site is None:
        raise InputError(
            f"{format_option('epochs')} trains on links between tracks, so it goes with {format_option('site')}."
        )
    check_training_options(options, backbone)
    image_options = {
        format_option("backbone"): backbone is not None,
        format_option("pixels"): pixels is not None,
        format_option("input_size"): input_size is not None,
        format_option("portable"): portable,
        format_option("scheduler"): scheduler is not None,
        format_option("device"): device not in ("auto", "cpu"),
        format_option("descriptors", flag="features.descriptors"): bool(descriptors),
    }
    if site is not None:
        unused = {"gallery": gallery, "probes": probes, "manifest": manifest, "bridge": bridge, "scale": scale}
        if names := [name for name, value in unused.items() if value is not None]:
            raise InputError(
                f"{format_option(names[0])} does not go with {format_option('site')}, which has cameras in place of "
                "two domains."
            )
        if portable and backbone is None:
            raise InputError(f"{format_option('portable')} needs a backbone. Give {format_option('backbone')}.")
        marked_pairs, dim = Feedback.read(feedback), _get_site_dim(model)
        site_input = read_sources(sources, video_options)
        if sources.videos:
            options = replace(options, scheduler=None)  # The crops are in a local temporary directory.
            backbone_options = backbone_options if backbone is None else load_backbone_early(backbone_options)
        with open_site(site_input) as source:
            log.info(f"Site: {source.describe()}.")
            if source.features is not None:
                _refuse_image_options(image_options)
            check_site(source, marked_pairs, refine_steps)  # These checks raise before the backbone is loaded.
            if source.features is None:
                _check_scheduler(options.scheduler)
            site_extractor = make_site_extractor(source, [] if portable else descriptors, backbone_options)
            result = fit_site(source, site_extractor, options, marked_pairs, dim=dim)
        if result.epoch_seconds is not None:
            log.info(
                f"{format_option('epochs', SUGGESTED_EPOCHS)} would also train the backbone on these links, in roughly "
                f"{format_duration(SUGGESTED_EPOCHS * result.epoch_seconds)} more."
            )
        return _save_model(result, out)
    if feedback is not None:
        raise InputError(
            f"{format_option('feedback')} names cameras and tracks, so it goes with {format_option('site')}."
        )
    gallery_source, probe_source = read_gallery_and_probes(
        gallery, probes, manifest, layout, any_sizes=scale is not None
    )
    log.info(f"Gallery: {gallery_source.describe()}.")
    log.info(f"Probes: {probe_source.describe() if len(probe_source) else 'none'}.")
    extractor = bridge_source = None
    if gallery_source.features is None:
        if bridge is not None:
            raise InputError(
                f"{format_option('bridge')} goes with precomputed features. From images, the bridge is made for you."
            )
        descriptors = DEFAULT_DESCRIPTORS if descriptors is None else descriptors
        _check_domain_inputs(
            gallery_source, model, options, backbone is not None and bool(descriptors) and not portable
        )
        extractor = make_extractor(descriptors, backbone_options, portable)
    else:
        _refuse_image_options(image_options)
        if scale is not None:
            raise InputError(
                f"{format_option('scale')} needs images. With features, give those of the shrunk gallery as "
                f"{format_option('bridge')}."
            )
        bridge = None if bridge is None else resolve_source(bridge, "bridge")
        log.info(f"Bridge: {bridge or 'none was given, so the gallery stands in'}.")
        if bridge is not None:
            bridge_source = Source(gallery_source.samples, read_bridge(bridge, gallery_source))
    options = replace(options, bridge=bridge_source)
    (result,) = fit_matchers(gallery_source, probe_source, extractor, [model or CMAE()], options)
    return _save_model(result, out)


def _check_domain_inputs(gallery: Source, model: CMAE | None, options: FitOptions, is_fused: bool) -> None:
    """Raise now what `fit_matchers` would raise after the backbone is loaded."""
    if options.scale is not None:
        validate_scales(options.scale)
    if model is not None:
        model.check_parameters()
        if is_fused:
            check_fused_dim(model.get_settings().dim)
    check_gallery_size(gallery)
    _check_scheduler(options.scheduler)


def _check_scheduler(address: str | None) -> None:
    if address is not None:
        with open_cluster_pool(address):
            pass


def _save_model(result: FitResult, out: StrPath | None) -> FitReport:
    if out is not None:
        result.matcher.save(out)
    return FitReport(**vars(result))


def _refuse_image_options(is_given: dict[str, bool]) -> None:
    """Raise an `InputError` for the first option that is given, as precomputed features would ignore it."""
    if names := [name for name, value in is_given.items() if value]:
        raise InputError(f"{names[0]} has no effect on precomputed features. It goes with images.")


def _get_site_dim(model: CMAE | None) -> int | None:
    """Return the estimator's `dim`. Its other parameters are those of two domains, and are refused."""
    if model is None:
        return None
    defaults = CMAE().get_arguments() | {"dim": model.dim}
    if names := [name for name, value in model.get_arguments().items() if value != defaults[name]]:
        raise InputError(
            f"model.{names[0]} has no meaning for {format_option('site')}. Of the model's parameters, only dim has."
        )
    return model.get_settings().dim
