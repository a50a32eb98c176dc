"""A fitted model in torch: a distance function, and a module for each domain.

The modules estimate an enlarged image's original size from its pixels.

Bilinear upscaling from n pixels puts every line in an n-dimensional subspace, apart from rounding to uint8. The
smallest such subspace that contains an image's lines gives its native size.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
import torchreid
from PIL import Image
from torch.nn import functional

from cmae_reid import CMAE, Matcher
from cmae_reid.backbones.adapter import AdapterSet, select_adapter_set
from cmae_reid.backbones.network import IMAGENET_STD
from cmae_reid.backbones.torch_backend import hook_outputs, unwrap_module
from cmae_reid.estimator.encoders import CoupledEncoders, Normaliser, check_raw_features_allowed
from cmae_reid.extension import InputError

Areas = Sequence[float] | torch.Tensor | None
GREEN = 1


def distance_function(model: Matcher | CMAE) -> Callable[..., torch.Tensor]:
    """Return a replacement for `torchreid.metrics.compute_distance_matrix` that encodes raw features first."""
    check_raw_features_allowed(model.has_adapters if isinstance(model, Matcher) else model.requires_adapters_)

    def compute_distance_matrix(input1: torch.Tensor, input2: torch.Tensor, metric: str = "euclidean") -> torch.Tensor:
        codes = model.encode_probe(input1), model.encode_gallery(input2)
        return torchreid.metrics.compute_distance_matrix(
            *(torch.tensor(c, device=input1.device) for c in codes), metric
        )

    return compute_distance_matrix


def _get_matcher(model: Matcher | CMAE) -> Matcher:
    """Return `model` as a `Matcher`. A `CMAE` holds no adapters, so a loaded one is read again from its file."""
    if isinstance(model, Matcher):
        return model
    if model.path_ is None:
        check_raw_features_allowed(model.requires_adapters_)
        return Matcher(model.encoders_)
    if CMAE.load(model.path_).encoders_.model_id != model.encoders_.model_id:
        raise InputError(f"{model.path_} has changed since this model was loaded. Give Matcher.load of it instead.")
    return Matcher.load(model.path_)


class AdaptedBackbone(torch.nn.Module):
    """Maps preprocessed images to features, applying a fitted model's adapters for each image's native size."""

    def __init__(self, backbone: torch.nn.Module, matcher: Matcher) -> None:
        super().__init__()
        extractor = matcher.extractor
        saved = extractor.backbone if extractor else None
        if extractor and saved and (extractor.specs or saved.stripes):
            raise InputError("This model takes more than a backbone's embedding. Encode images with Matcher.")
        self.backbone = backbone
        self.sets = saved.sets if saved else ()
        self.std = saved.network.preprocessing.std if saved else IMAGENET_STD

    def forward(self, images: torch.Tensor, areas: Areas = None, enlargement: float = 1) -> torch.Tensor:
        """Return (n, width) features of (n, 3, height, width) `images`.

        Args:
            areas: Each image's pixel count before the transform. By default it is estimated from the image.
            enlargement: The factor by which those areas had already been upscaled.
        """
        if not self.sets:
            return self._run_backbone(images, None)
        if areas is None:
            areas = [
                estimate_native_area(255 * self.std[GREEN] * green)
                for green in images[:, GREEN].float().numpy(force=True)
            ]
        if len(areas) != len(images):
            raise InputError(f"There are {len(images)} images and {len(areas)} areas. Give one area for each.")
        groups: dict[AdapterSet | None, list[int]] = {}
        for index, area in enumerate(areas):
            groups.setdefault(select_adapter_set(self.sets, float(area) / enlargement), []).append(index)
        features = torch.cat([self._run_backbone(images[indices], adapters) for adapters, indices in groups.items()])
        return features[torch.tensor([index for indices in groups.values() for index in indices]).argsort()]

    def _run_backbone(self, images: torch.Tensor, adapters: AdapterSet | None) -> torch.Tensor:
        """Run the backbone in evaluation mode. In training mode, torchreid's models return batch-dependent logits."""
        network = unwrap_module(self.backbone)
        pending = {adapter.point.name: adapter for adapter in (adapters.adapters if adapters else ())}
        modes = {module: module.training for module in network.modules()}
        try:
            with hook_outputs(network, lambda name, values: pending.pop(name)(values), list(pending)):
                features = network.eval()(images)
        finally:
            for module, training in modes.items():
                module.training = training
        if pending:
            raise InputError(f"The adapters are for another network: this one has no layer {next(iter(pending))}.")
        return features.flatten(1)


class _Projection(torch.nn.Module):
    mean: torch.Tensor
    weights: torch.Tensor

    def __init__(self, normaliser: Normaliser, weights: torch.Tensor) -> None:
        super().__init__()
        self.blocks, self.lengths = normaliser.blocks, normaliser.lengths
        self.register_buffer("mean", torch.tensor(normaliser.mean))
        self.register_buffer("weights", weights)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        blocks = zip((features - self.mean).split(self.blocks, dim=1), self.lengths, strict=True)
        return torch.cat([length * functional.normalize(block) for block, length in blocks], dim=1) @ self.weights


class _Encoder(torch.nn.Module):
    def __init__(self, backbone: torch.nn.Module, model: Matcher | CMAE) -> None:
        super().__init__()
        matcher = _get_matcher(model)
        self.features = AdaptedBackbone(backbone, matcher)
        if not isinstance(matcher.encoders, CoupledEncoders):
            raise InputError("This model takes more than a backbone's embedding. Encode images with Matcher.")
        self.encoders = matcher.encoders
        self.postprocessing = self.encoders.postprocessing
        self.enlargement = matcher.bridge.enlargement if matcher.bridge else 1
        self.device = next(backbone.parameters(), torch.empty(0)).device

    def scale_codes(self, codes: torch.Tensor) -> torch.Tensor:
        if self.postprocessing.unit_length:
            return functional.normalize(codes)
        if self.postprocessing.max_length:
            return codes / (codes.norm(dim=1, keepdim=True) / self.postprocessing.max_length).clamp(min=1)
        return codes


class ProbeEncoder(_Encoder):
    """Maps preprocessed query images to codes. For `areas`, see `AdaptedBackbone`."""

    def __init__(self, backbone: torch.nn.Module, model: Matcher | CMAE) -> None:
        super().__init__(backbone, model)
        self.probe = _Projection(self.encoders.probe_normaliser, torch.tensor(self.encoders.probe_projection))
        self.to(self.device)

    def forward(self, images: torch.Tensor, areas: Areas = None) -> torch.Tensor:
        """Return (n, dim) codes of (n, 3, height, width) images, whose original pixel counts are `areas`."""
        codes = self.scale_codes(self.probe(self.features(images, areas, self.enlargement)))
        return functional.pad(codes, (0, 1)) if self.postprocessing.hubness else codes


class GalleryEncoder(_Encoder):
    """Maps preprocessed gallery images to codes, optionally with their downscaled copies as `bridge`."""

    cohort: torch.Tensor

    def __init__(self, backbone: torch.nn.Module, model: Matcher | CMAE) -> None:
        super().__init__(backbone, model)
        encoders = self.encoders
        self.gallery = _Projection(encoders.gallery_normaliser, torch.tensor(encoders.gallery_projection))
        self.bridge = _Projection(encoders.bridge_normaliser, torch.tensor(encoders.probe_projection))
        if self.postprocessing.hubness:
            self.register_buffer("cohort", torch.tensor(self.postprocessing.hubness.cohort))
        self.to(self.device)

    def forward(
        self, images: torch.Tensor, bridge: torch.Tensor | None = None, areas: Areas = None, bridge_areas: Areas = None
    ) -> torch.Tensor:
        """Return (n, dim) codes of (n, 3, height, width) images. `bridge` holds their downscaled copies."""
        codes = self.gallery(self.features(images, areas))
        if bridge is not None:
            codes = codes.lerp(self.bridge(self.features(bridge, bridge_areas)), self.postprocessing.blend)
        codes = self.scale_codes(codes)
        if not (hubs := self.postprocessing.hubness):
            return codes
        near = torch.cdist(codes, self.cohort).topk(hubs.neighbour_count, largest=False).values.square().mean(dim=1)
        return torch.column_stack([codes, (hubs.weight * (hubs.baseline_distance - near).relu()).sqrt()])


LINES = 12
MIN_LENGTH = 2
MAX_SHARE = 0.7  # Of the upscaled length. A longer native side counts as full resolution.
ROUNDING = 0.25  # The mean squared error that rounding may leave. Pillow rounds twice, which gives up to 1/6.


@cache
def _build_subspaces(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the candidate native lengths, and their orthonormal bases as (length, sum of those lengths)."""
    native_lengths = np.arange(MIN_LENGTH, max(MIN_LENGTH, int(MAX_SHARE * length)) + 1)
    bases = []
    for own in native_lengths.tolist():
        enlarged = Image.fromarray(np.eye(own, dtype=np.float32)).resize((own, length), Image.Resampling.BILINEAR)
        bases.append(np.linalg.qr(np.asarray(enlarged, float))[0])
    return native_lengths, np.hstack(bases)


def _estimate_native_length(lines: np.ndarray) -> int:
    length = lines.shape[1]
    lines = lines[np.linspace(0, len(lines) - 1, LINES + 2).astype(int)[1:-1]]
    native_lengths, bases = _build_subspaces(length)
    held = np.add.reduceat(np.square(lines @ bases).sum(axis=0), np.cumsum(native_lengths) - native_lengths)
    fits = np.square(lines).sum() - held <= ROUNDING * LINES * (length - native_lengths)
    return int(native_lengths[fits.argmax()]) if fits.any() else length


def estimate_native_area(channel: np.ndarray) -> int:
    """Return an image's pixel count before upscaling, from one (height, width) `channel` on a scale of 0 to 255."""
    channel = channel.astype(float)
    return _estimate_native_length(channel.T) * _estimate_native_length(channel)
