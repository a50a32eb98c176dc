"""A trainable copy of a backbone at another input size, and its conversion back to a `Backbone`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xxhash
from torch.nn.modules.batchnorm import _BatchNorm

from cmae_reid.backbones.backbone import Backbone
from cmae_reid.backbones.network import build_grid_weights, get_first_line
from cmae_reid.backbones.torch_backend import TorchNetwork
from cmae_reid.errors import InputError, format_option

ROOT_EPSILON = 1e-4  # Bounds the gradient of a stripe's square root at 0.


def resize_backbone(backbone: Backbone, size: Sequence[int], is_required: bool) -> Backbone:
    """Return the backbone in torch, with no adapters, for images of `size`.

    A network that cannot take that size keeps its own or, if the size `is_required`, raises an `InputError`.
    """
    network = backbone.get_torch_network()
    assert network
    try:
        resized = TorchNetwork(network.module, replace(network.preprocessing, size=list(size)), network.device)
        resized.insertion_points  # noqa: B018  # This runs the network.
    except Exception as error:  # This runs the user's code, which can fail in any way.
        if is_required:
            raise InputError(
                f"{format_option('train_size')} is {size[0]} × {size[1]}, and the backbone fails at that size "
                f"({get_first_line(error)}). Omit it. {format_option('input_size')} rebuilds a transformer for a size."
            ) from None
        resized = network
    return Backbone(None, resized, stripes=backbone.stripes, checkpoint=backbone.checkpoint)


class TrainableNetwork:
    """A copy of a backbone from `resize_backbone` whose batch normalisation uses each batch's own statistics.

    The other layers stay in evaluation mode, in which a torchreid model returns its embedding and dropout is off.

    Attributes:
        digest: A hash of the architecture and the initial weights. It omits unused ones, such as a classifier's,
            which are random in each process.
        parameters: Those that the embedding depends on, all of which are trained.
    """

    def __init__(self, backbone: Backbone) -> None:
        assert backbone.module
        self._source, self._network = backbone, backbone.module.to_device(backbone.device)
        self.module, self.device, self.blocks = self._network.module, backbone.device, list(backbone.blocks)
        self.batch_norms = [layer for layer in self.module.modules() if isinstance(layer, _BatchNorm)]
        self._grids = {}
        for point in backbone.stripe_points:
            down, across = build_grid_weights(point.shape[1], point.shape[2], backbone.stripes)
            self._grids[point.name] = torch.tensor(np.kron(down, across.T), device=self.device)

        for tensor in self.module.parameters():
            if tensor.ndim == 4:
                tensor.data = tensor.data.contiguous(memory_format=torch.channels_last)
        self.parameters = self._select_parameters()
        digest = xxhash.xxh3_128(repr(self.module).encode())
        for values in self.parameters:
            digest.update(values.numpy(force=True).tobytes())
        self.digest = digest.hexdigest()
        for layer in self.batch_norms:
            layer.train()

    def _select_parameters(self) -> list[torch.Tensor]:
        """Unfreeze and return the parameters that the embedding depends on."""
        parameters = [tensor.requires_grad_() for tensor in self.module.parameters() if tensor.is_floating_point()]
        inputs = torch.zeros((1, 3, *self._source.size), device=self.device)
        (embedding,) = self._network.run_module(inputs, lambda _, values: values, [])
        if not embedding.requires_grad:
            raise InputError(f"{format_option('epochs')} cannot train this backbone: its embedding has no gradient.")
        gradients = torch.autograd.grad(embedding.sum(), parameters, allow_unused=True)
        for tensor, gradient in zip(parameters, gradients, strict=True):
            tensor.requires_grad_(gradient is not None)
        return [tensor for tensor in parameters if tensor.requires_grad]

    def extract_features(self, images: np.ndarray) -> torch.Tensor:
        """Return the (images, width) embeddings and stripes of (images, height, width, 3) bytes."""
        stripe_blocks = []

        def pool_stripes(name: str, values: torch.Tensor) -> torch.Tensor:
            means = (self._grids[name] @ values.permute(0, 2, 3, 1).flatten(1, 2)).mT.flatten(1)
            stripe_blocks.append(means / (means.abs() + ROOT_EPSILON).sqrt())
            return values

        # Normalisation is three times as fast on planar channels, and the convolutions are faster on interleaved ones.
        pixels = torch.from_numpy(images).to(self.device).permute(0, 3, 1, 2).contiguous()
        inputs = self._network.normalise_pixels(pixels).contiguous(memory_format=torch.channels_last)
        (embeddings,) = self._network.run_module(inputs, pool_stripes, list(self._grids))
        return torch.cat([embeddings.flatten(1), *stripe_blocks], dim=1)

    @torch.no_grad()
    def estimate_batch_norms(self, batches: Iterable[np.ndarray]) -> None:
        """Replace the running statistics with their means over `batches` of images."""
        for layer in self.batch_norms:
            layer.reset_running_stats()
            layer.momentum = None
        for images in batches if self.batch_norms else ():
            self.extract_features(images)

    def create_backbone(self) -> Backbone:
        """Return a frozen backbone with the current weights, and a checkpoint of them if the source had one."""
        source, preprocessing = self._source, self._network.preprocessing
        self.module.zero_grad()
        for tensor in self.module.parameters():
            tensor.data = tensor.data.contiguous()
        backbone = Backbone.from_module(
            self.module, source.size, preprocessing.mean, preprocessing.std, source.stripes, "cpu", preprocessing.bgr
        )
        if source.checkpoint:
            state: dict[str, Any] = self.module.state_dict()
            weights = {name: state[name].numpy(force=True).copy() for name in source.checkpoint["weights"]}
            backbone.checkpoint = {"architecture": source.checkpoint["architecture"], "weights": weights}
        return backbone.to_device(self.device)
