"""The public interface for plugins. A plugin imports from this module and from `cmae_reid` itself, and no other."""

from cmae_reid import tuning
from cmae_reid.arrays import iterate_chunks, l2_normalise, validate_matrix
from cmae_reid.backbones import Backbone
from cmae_reid.backbones.adapter import AdapterSet, select_adapter_set
from cmae_reid.backbones.network import DEFAULT_INPUT_SIZE, IMAGENET_STD, Preprocessing, get_first_line, pool_grid
from cmae_reid.backbones.torch_backend import hook_outputs, unwrap_module
from cmae_reid.config_files import Section, read_settings
from cmae_reid.data.degrade import (
    MLR,
    Degradation,
    degrade_sample,
    draw_degradations,
    draw_probe_degradations,
    validate_scales,
)
from cmae_reid.data.directory_layout import parse_file_name
from cmae_reid.data.images import read_image, read_image_area
from cmae_reid.data.manifest import read_manifest
from cmae_reid.data.samples import Sample, Source, map_images
from cmae_reid.data.sources import read_source
from cmae_reid.datasets.faces import FaceAligner
from cmae_reid.datasets.public import list_viper_files, load_caviar, load_ub_kinface
from cmae_reid.datasets.trials import Trial, create_single_shot_samples, mask_sample, split_by_identity, split_in_half
from cmae_reid.errors import ImageError, InputError, validate_settings
from cmae_reid.estimator.encoders import CoupledEncoders, Normaliser, check_raw_features_allowed
from cmae_reid.estimator.hyperparameters import Parameters
from cmae_reid.estimator.selection import get_fixed_parameters
from cmae_reid.features.base import Descriptor
from cmae_reid.features.cache import FeatureCache
from cmae_reid.features.deep import DeepDescriptor
from cmae_reid.features.extractor import Extractor
from cmae_reid.metrics import Scores, evaluate_distances, summarise_metrics
from cmae_reid.model.adaptation import build_bridge, fit_adapters
from cmae_reid.model.domains.features import select_training_images
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions, suppress_info_logs
from cmae_reid.model.site.fit import fit_site
from cmae_reid.parallel import map_batches
from cmae_reid.paths import get_cache_directory, resolve_file
from cmae_reid.progress import pause_heartbeat
from cmae_reid.serialization.atomic_write import (
    StrPath,
    check_output_path,
    check_writable,
    translate_write_errors,
    write_file,
)

__all__ = [
    "DEFAULT_INPUT_SIZE",
    "IMAGENET_STD",
    "MLR",
    "AdapterSet",
    "Backbone",
    "DeepDescriptor",
    "Degradation",
    "Descriptor",
    "CoupledEncoders",
    "Extractor",
    "FaceAligner",
    "FeatureCache",
    "FitOptions",
    "ImageError",
    "InputError",
    "Normaliser",
    "Parameters",
    "Preprocessing",
    "Sample",
    "Scores",
    "Section",
    "Source",
    "StrPath",
    "Trial",
    "build_bridge",
    "check_output_path",
    "check_raw_features_allowed",
    "check_writable",
    "create_single_shot_samples",
    "degrade_sample",
    "draw_degradations",
    "draw_probe_degradations",
    "evaluate_distances",
    "fit_adapters",
    "fit_matchers",
    "fit_site",
    "get_cache_directory",
    "get_first_line",
    "get_fixed_parameters",
    "hook_outputs",
    "iterate_chunks",
    "l2_normalise",
    "list_viper_files",
    "load_caviar",
    "load_ub_kinface",
    "map_batches",
    "map_images",
    "mask_sample",
    "parse_file_name",
    "pause_heartbeat",
    "pool_grid",
    "read_image",
    "read_image_area",
    "read_manifest",
    "read_settings",
    "read_source",
    "resolve_file",
    "select_adapter_set",
    "select_training_images",
    "split_by_identity",
    "split_in_half",
    "summarise_metrics",
    "suppress_info_logs",
    "translate_write_errors",
    "tuning",
    "unwrap_module",
    "validate_matrix",
    "validate_scales",
    "validate_settings",
    "write_file",
]
