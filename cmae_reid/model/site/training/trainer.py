"""The state of a training run, and the steps that change it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from cmae_reid import tuning
from cmae_reid.arrays import compute_group_means, l2_normalise
from cmae_reid.data.feedback import Constraints
from cmae_reid.data.tracks import Tracks
from cmae_reid.errors import InputError, format_option
from cmae_reid.estimator.linalg import compute_second_moment
from cmae_reid.linking.linker import TrackLinker
from cmae_reid.model.site import solver
from cmae_reid.model.site.self_training import MIN_TRUSTED_PROBABILITY, find_trusted_people
from cmae_reid.model.site.training.batches import BATCH_SIZE, ImageFile, Views, augment_images
from cmae_reid.model.site.training.loss import compute_proxy_loss, update_proxies
from cmae_reid.model.site.training.network import TrainableNetwork

LEARNING_RATE, WEIGHT_DECAY, WARMUP_SHARE = 3e-3, 0.05, 0.1
FULL_RATE_FAN_IN = 150  # Adam changes a layer's output in proportion to its fan-in, so wider layers get a lower rate.
RATE_WITHOUT_BATCH_NORM = 0.05  # Relative. Nothing renormalises such a network's activations after a large step.
PROJECTION_RATE, PROJECTION_DEVIATION = 0.3 * LEARNING_RATE, 0.02
EMBEDDING_LOSS_WEIGHT = 1.0  # Of the loss on the plain embedding, which a checkpoint exports.
LINKED_IMAGES_PER_TRACK = 4
BATCH_NORM_BATCH_COUNT = 8


@dataclass(frozen=True)
class TrainingSite:
    """What is known of a site before training.

    Attributes:
        people: (tracks,) the closed form's linked people.
        is_held_out: (tracks,) whether a track is excluded from the gradient steps. It is still linked.
    """

    tracks: Tracks
    constraints: Constraints
    use_times: bool
    people: np.ndarray
    is_held_out: np.ndarray


class Trainer:
    """Trains `network` and a projection of its features. Each step's randomness depends only on `seed` and the step.

    Attributes:
        people: (tracks,) the current linked people.
        proxies: (views, dim) unit vectors: those of the projected codes, and those of the embedding alone.
    """

    def __init__(self, network: TrainableNetwork, images: ImageFile, site: TrainingSite, seed: int) -> None:
        self.network, self.images, self.site, self.seed = network, images, site, seed
        self.people, self.proxies = site.people, list[torch.Tensor]()
        self._cameras = site.tracks.sample_cameras
        self._is_trained = ~site.is_held_out[site.tracks.sample_tracks]
        self.projection = torch.zeros((sum(network.blocks), tuning.SITE_DIM), device=network.device, requires_grad=True)

        rate = LEARNING_RATE * (1 if network.batch_norms else RATE_WITHOUT_BATCH_NORM)
        by_rate = {PROJECTION_RATE: [self.projection]}
        for tensor in network.parameters:
            by_rate.setdefault(rate * min(1, FULL_RATE_FAN_IN / math.prod(tensor.shape[1:])), []).append(tensor)
        groups = [{"params": tensors, "peak_rate": peak_rate} for peak_rate, tensors in by_rate.items()]
        self._optimiser = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)

    @torch.no_grad()
    def initialise_head(self) -> None:
        """Start the projection as the whitening by the linked people, and the proxies as their mean codes."""
        rows, features = self._extract_track_features()
        is_trained = self._is_trained[rows]
        trained = features.numpy(force=True)[is_trained]
        basis = solver.compute_basis(trained, tuning.SITE_DIRECTIONS)
        reduced, people = trained @ basis, self.people[self.site.tracks.sample_tracks[rows[is_trained]]]
        total_scatter = compute_second_moment(reduced) / len(reduced)
        whitening = basis @ solver.fit_whitening(reduced, total_scatter, people, tuning.SITE_DIM)
        whitening *= PROJECTION_DEVIATION / (whitening.std() or 1)
        self.projection[:, : whitening.shape[1]] = torch.tensor(whitening)
        self._reset_proxies(rows, features)

    @torch.no_grad()
    def relink_tracks(self) -> None:
        """Link all the tracks by the current codes, and start new proxies for those people."""
        rows, features = self._extract_track_features()
        tracks, linker = self.site.tracks, TrackLinker(MIN_TRUSTED_PROBABILITY, self.site.use_times)
        tracks = replace(tracks, sample_tracks=tracks.sample_tracks[rows])
        codes = functional.normalize(features @ self.projection).numpy(force=True)
        self.people = find_trusted_people(linker, tracks.compute_means(codes), tracks, self.site.constraints)
        self._reset_proxies(rows, features)

    def run_step(self, step: int, step_count: int) -> float:
        """Take one gradient step, and return its loss. Raise an `InputError` if that is not finite."""
        rng = np.random.default_rng([self.seed, step])
        rows, views = self._views.draw_batch(rng)
        features = self.network.extract_features(augment_images(self.images.read_images(rows), rng))
        features = features - features.mean(dim=0)
        embeddings = functional.normalize(features[:, : self.network.blocks[0]])
        codes = functional.normalize(self._normalise_blocks(features) @ self.projection)

        targets = torch.as_tensor(views, device=self.network.device)
        code_proxies, embedding_proxies = self.proxies
        loss = compute_proxy_loss(codes, targets, code_proxies, self._views)
        loss = loss + EMBEDDING_LOSS_WEIGHT * compute_proxy_loss(embeddings, targets, embedding_proxies, self._views)
        self._optimiser.zero_grad()
        loss.backward()
        gradients = [tensor.grad for tensor in self.network.parameters if tensor.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if not (loss + norm).isfinite():
            raise InputError(
                f"Training stopped at step {step + 1:,} of {step_count:,}: the loss or its gradient is NaN or "
                f"infinite. Check the backbone's weights and {format_option('pixels')}, or omit "
                f"{format_option('epochs')}."
            )
        for group in self._optimiser.param_groups:
            group["lr"] = group["peak_rate"] * compute_rate_factor(step, step_count)
        self._optimiser.step()
        update_proxies(codes, targets, code_proxies)
        update_proxies(embeddings, targets, embedding_proxies)
        return loss.item()

    def estimate_batch_norms(self) -> None:
        """Set the running statistics to those of the whole site's unaugmented images."""
        rng = np.random.default_rng(self.seed)
        batches = (self._views.draw_batch(rng)[0] for _ in range(BATCH_NORM_BATCH_COUNT))
        self.network.estimate_batch_norms(map(self.images.read_images, batches))

    def state_dict(self) -> dict[str, Any]:
        return {
            "module": self.network.module.state_dict(),
            "optimiser": self._optimiser.state_dict(),
            "projection": self.projection.detach(),
            "people": torch.tensor(self.people),
            "proxies": self.proxies,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.network.module.load_state_dict(state["module"])
        self._optimiser.load_state_dict(state["optimiser"])
        self.projection.data.copy_(state["projection"])
        self.people, self.proxies = state["people"].numpy(force=True), state["proxies"]
        self._views = self._group_views(np.arange(len(self._cameras)))

    def _normalise_blocks(self, features: torch.Tensor) -> torch.Tensor:
        blocks = [functional.normalize(block) for block in features.split(self.network.blocks, dim=1)]
        return torch.cat(blocks, dim=1) / math.sqrt(len(blocks))

    def _group_views(self, rows: np.ndarray) -> Views:
        """Return the views of those of the samples `rows` that are not held out, as indices into `rows`."""
        people = self.people[self.site.tracks.sample_tracks[rows]]
        return Views.from_samples(np.flatnonzero(self._is_trained[rows]), people, self._cameras[rows])

    def _reset_proxies(self, rows: np.ndarray, features: torch.Tensor) -> None:
        self._views, view_rows = self._group_views(np.arange(len(self._cameras))), self._group_views(rows).rows
        groups = np.repeat(np.arange(len(view_rows)), list(map(len, view_rows)))
        self.proxies = []
        for values in (features @ self.projection, features[:, : self.network.blocks[0]]):
            means = compute_group_means(l2_normalise(values.numpy(force=True)[np.concatenate(view_rows)]), groups)
            self.proxies.append(features.new_tensor(l2_normalise(means)))

    def _extract_track_features(self) -> tuple[np.ndarray, torch.Tensor]:
        """Return up to LINKED_IMAGES_PER_TRACK samples of every track, and their features, centred by camera."""
        rng, sample_tracks = np.random.default_rng(self.seed), self.site.tracks.sample_tracks
        rows = np.lexsort([rng.random(len(sample_tracks)), sample_tracks])
        ranks = np.arange(len(rows)) - np.searchsorted(sample_tracks[rows], sample_tracks[rows])
        rows = rows[ranks < LINKED_IMAGES_PER_TRACK]

        features = torch.empty((len(rows), sum(self.network.blocks)), device=self.network.device)
        for indices, padding in _iterate_camera_batches(self._cameras[rows], rng):
            batch = self.network.extract_features(self.images.read_images(rows[np.append(indices, padding)]))
            features[indices] = self._normalise_blocks(batch - batch.mean(dim=0))[: len(indices)]
        if not features.isfinite().all():
            raise InputError("Training stopped: the backbone's features are NaN or infinite. Check its weights.")
        return rows, features


def compute_rate_factor(step: int, step_count: int) -> float:
    """Return the learning rate relative to its peak: a linear warm-up, times a cosine decay."""
    return min(1, (step + 1) / (WARMUP_SHARE * step_count)) * (1 + math.cos(math.pi * step / step_count)) / 2


def _iterate_camera_batches(cameras: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield shuffled indices of one camera each, and random indices that pad a small camera's batch to BATCH_SIZE."""
    for camera in np.unique(cameras):
        indices = rng.permutation(np.flatnonzero(cameras == camera))
        for batch in np.array_split(indices, max(1, len(indices) // (2 * BATCH_SIZE))):
            yield batch, rng.integers(len(cameras), size=max(0, BATCH_SIZE - len(batch)))
