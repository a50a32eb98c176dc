"""The model of one run of `link`: the given one, the directory's own, or one that is fitted on the source."""

import logging
from dataclasses import dataclass, replace

from cmae_reid.data.feedback import Feedback
from cmae_reid.data.track_parts import get_whole_name
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError, format_option
from cmae_reid.features.cache import FeatureCache
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.matcher import Matcher
from cmae_reid.model.site.fit import check_site, fit_site
from cmae_reid.model.site.training.options import check_training_options
from cmae_reid.people.batches import Batch
from cmae_reid.people.files import MODEL_NAME
from cmae_reid.serialization.atomic_write import StrPath
from cmae_reid.stores.model_files import check_model_path
from cmae_reid.workflows.arguments import load_matcher
from cmae_reid.workflows.config import BackboneOptions, make_site_extractor
from cmae_reid.workflows.site_writer import SiteWriter
from cmae_reid.workflows.video_site import DEFAULT_BACKBONE, SiteSources, load_backbone_early

log = logging.getLogger(__name__)

MIN_ADAPTED_CROPS = 1000


@dataclass
class MatcherProvider:
    """A loaded `matcher`, or else the options with which `get_matcher` fits one and keeps it in `fitted`."""

    matcher: Matcher | None
    backbone_options: BackboneOptions
    fit_options: FitOptions
    fitted: Matcher | None = None

    def get_matcher(self, batch: Batch, marks: Feedback, use_times: bool) -> Matcher:
        if self.matcher:
            return self.matcher
        names = set(map(get_whole_name, Tracks.from_samples(batch.samples).names))
        pairs = [pair for pair in marks.pairs if {get_whole_name(pair.first), get_whole_name(pair.second)} <= names]
        check_site(batch.source, Feedback(pairs))  # Raises before the backbone is loaded.
        extractor = make_site_extractor(batch.source, None, self.backbone_options, FeatureCache())
        options = replace(self.fit_options, adapt=False) if _is_single_short_video(batch) else self.fit_options
        self.fitted = fit_site(batch.source, extractor, options, Feedback(pairs), use_times).matcher
        return self.fitted


def _is_single_short_video(batch: Batch) -> bool:
    """Return whether the crops are few and from one camera's video. Adapters then triple the time, for no gain."""
    samples = batch.samples
    is_from_video = all(sample.frame_span for sample in samples)
    return is_from_video and len(samples) < MIN_ADAPTED_CROPS and len({sample.camid for sample in samples}) == 1


def create_matcher_provider(
    model: StrPath | Matcher | None,
    backbone_options: BackboneOptions,
    fit_options: FitOptions,
    sources: SiteSources,
    writer: SiteWriter,
    append: bool,
) -> MatcherProvider:
    """Validate the options, and load what could be refused. With `append`, a backbone is fitted only once."""
    has_backbone = backbone_options.source is not None
    if model is not None and (backbone_options.pixels or backbone_options.input_size):
        raise InputError(
            f"{format_option('pixels')} and {format_option('input_size')} go with {format_option('backbone')}. A model "
            "has its own."
        )
    either_error = InputError(
        f"Give either {format_option('model')}, or {format_option('backbone')} to fit one on SOURCE."
    )
    if model is not None and has_backbone:
        raise either_error
    if model is None and not has_backbone and sources.videos:
        backbone_options = replace(backbone_options, source=DEFAULT_BACKBONE)
    check_training_options(fit_options, backbone_options.source)

    model_path = writer.directory and writer.directory / MODEL_NAME
    if model is None and append and writer.state.gallery.has_model:
        if has_backbone:
            log.info(f"{writer.directory} has a model, so none is fitted. {format_option('model')} replaces it.")
        return MatcherProvider(None, backbone_options, fit_options)
    if model is None and append and model_path and model_path.exists():
        model = model_path
    if model is not None:
        matcher = load_matcher(model, backbone_options.device)
        if sources.videos:
            matcher.require_input(images=True)
        matcher.log_device()
        return MatcherProvider(matcher, backbone_options, fit_options)

    if backbone_options.source is None and sources.others:
        raise either_error
    if model_path:
        check_model_path(model_path, sources.paths)
    if sources.videos:  # Tracking can take hours.
        backbone_options = load_backbone_early(backbone_options)
    return MatcherProvider(None, backbone_options, fit_options)
