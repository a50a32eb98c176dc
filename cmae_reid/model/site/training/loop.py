"""The training loop, with its progress and the snapshots from which an interrupted run resumes."""

import logging
import pickle
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import xxhash

from cmae_reid.arrays import enable_memory_reuse
from cmae_reid.backbones.backbone import Backbone
from cmae_reid.data.samples import Source
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.site.training.batches import BATCH_SIZE, ImageFile
from cmae_reid.model.site.training.network import TrainableNetwork
from cmae_reid.model.site.training.options import format_duration
from cmae_reid.model.site.training.trainer import Trainer, TrainingSite
from cmae_reid.paths import get_cache_directory
from cmae_reid.progress import track_progress
from cmae_reid.serialization.atomic_write import replace_atomically

log = logging.getLogger(__name__)

RELINK_SHARES = 0.15, 0.5  # Of the steps.
SNAPSHOT_INTERVAL_SECONDS = 30
MAX_SNAPSHOT_AGE_SECONDS = 7 * 24 * 3600
SNAPSHOT_VERSION = 3  # Increase it with any change to the recipe.


@torch.inference_mode(False)
@torch.enable_grad()
def train_backbone(
    backbone: Backbone, source: Source, site: TrainingSite, options: FitOptions
) -> tuple[Backbone, Path]:
    """Return a trained copy of a backbone from `resize_backbone`, and its snapshot, which the caller deletes."""
    enable_memory_reuse()
    with closing(ImageFile(source.samples, backbone.network.preprocessing)) as images:
        # 1. Resume the same run, or start the head from the closed form's links.
        trainer = Trainer(TrainableNetwork(backbone), images, site, options.seed)
        path = _get_snapshot_path(backbone, trainer, options)
        if not (first_step := _load_snapshot(trainer, path)):
            trainer.initialise_head()

        # 2. Take gradient steps, and link again at RELINK_SHARES of them.
        _run_steps(trainer, first_step, max(1, len(source) // BATCH_SIZE), options.epochs, path)

        # 3. Freeze the network with the whole site's batch statistics.
        trainer.estimate_batch_norms()
    return trainer.network.create_backbone(), path


def _run_steps(trainer: Trainer, first_step: int, epoch_length: int, epochs: int, snapshot_path: Path) -> None:
    step_count, (height, width) = epochs * epoch_length, trainer.images.size
    relink_steps = {int(share * step_count) for share in RELINK_SHARES} - {0}
    resumption = f" Resuming after step {first_step:,}." if first_step else ""
    log.info(f"Training at {height} × {width}: {epochs} epoch(s), {step_count:,} steps.{resumption}")
    start_time = snapshot_time = time.monotonic()
    losses = []
    with track_progress("Training the backbone", step_count - first_step) as advance:
        for step in range(first_step, step_count):
            if step in relink_steps:
                trainer.relink_tracks()
            losses.append(trainer.run_step(step, step_count))
            advance(1)
            done_count, now = step + 1, time.monotonic()
            ends_epoch = done_count % epoch_length == 0
            if ends_epoch or now - snapshot_time > SNAPSHOT_INTERVAL_SECONDS:
                with replace_atomically(snapshot_path) as partial_path, partial_path.open("wb") as file:
                    torch.save({"step": done_count, "trainer": trainer.state_dict()}, file)
                snapshot_time = now
            if ends_epoch:
                seconds_left = (now - start_time) * (step_count - done_count) / (done_count - first_step)
                log.info(
                    f"Epoch {done_count // epoch_length} of {epochs}: loss {np.mean(losses):.2f}, "
                    f"{trainer.people.max() + 1:,} linked people, {format_duration(seconds_left)} left."
                )
                losses.clear()


def _get_snapshot_path(backbone: Backbone, trainer: Trainer, options: FitOptions) -> Path:
    """Return a path whose name is a hash of every input to the run."""
    site, tracks = trainer.site, trainer.site.tracks
    settings = SNAPSHOT_VERSION, options.epochs, options.seed, site.use_times, backbone.blocks
    inputs = trainer.network.digest, backbone.network.preprocessing, trainer.images.digest
    digest = xxhash.xxh3_128(repr([settings, inputs]).encode())
    arrays = [site.people, site.is_held_out, site.constraints.same, site.constraints.different, tracks.sample_tracks]
    for array in (*arrays, tracks.cameras, tracks.labels, tracks.start_times, tracks.end_times, tracks.frame_spans):
        digest.update(repr(array.shape).encode() + array.tobytes())
    return get_cache_directory() / "training" / f"{digest.hexdigest()}.pt"


def _load_snapshot(trainer: Trainer, path: Path) -> int:
    """Restore `trainer` and return its step count, or 0 without a readable snapshot. Delete abandoned snapshots."""
    for other_path in path.parent.glob("*"):
        if time.time() - other_path.stat().st_mtime > MAX_SNAPSHOT_AGE_SECONDS:
            other_path.unlink(missing_ok=True)
    try:
        snapshot = torch.load(path, trainer.network.device, weights_only=True)
    except OSError, EOFError, RuntimeError, pickle.UnpicklingError:
        return 0
    trainer.load_state_dict(snapshot["trainer"])
    return snapshot["step"]
