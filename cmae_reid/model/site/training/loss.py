"""The loss: a softmax over proxies, with one proxy for each person on each camera.

The proxies follow CAP, "Camera-aware Proxies for Unsupervised Person Re-ID" (AAAI 2021).
"""

import torch
from torch.nn import functional

from cmae_reid.model.site.training.batches import IMAGES_PER_VIEW, Views

TEMPERATURE = 0.07
PROXY_UPDATE_RATE = 0.8


def compute_proxy_loss(codes: torch.Tensor, targets: torch.Tensor, proxies: torch.Tensor, views: Views) -> torch.Tensor:
    """Return the mean loss of a batch.

    Args:
        codes: (images, dim) unit vectors, IMAGES_PER_VIEW consecutive ones for each target.
        targets: The batch's views.
        proxies: (views, dim) unit vectors.
    """
    people, cameras = (torch.as_tensor(labels, device=codes.device) for labels in (views.people, views.cameras))
    targets = targets.repeat_interleave(IMAGES_PER_VIEW)
    is_same_person, is_same_camera = people[targets, None] == people, cameras[targets, None] == cameras
    logits = codes @ proxies.T / TEMPERATURE

    # A code is pulled towards its person's other views. Its own counts only if there is no other.
    is_excluded = is_same_person & is_same_camera & (is_same_person.sum(dim=1, keepdim=True) > 1)
    is_positive = is_same_person & ~is_excluded
    log_probabilities = logits.masked_fill(is_excluded, -torch.inf).log_softmax(dim=1)
    losses = -log_probabilities.where(is_positive, 0).sum(dim=1) / is_positive.sum(dim=1)
    return losses.mean()


@torch.no_grad()
def update_proxies(codes: torch.Tensor, targets: torch.Tensor, proxies: torch.Tensor) -> None:
    """Move each target's proxy towards the mean of its codes, in place. The arguments are those of the loss."""
    means = functional.normalize(codes.view(len(targets), IMAGES_PER_VIEW, -1).mean(dim=1))
    proxies[targets] = functional.normalize(proxies[targets].lerp(means, PROXY_UPDATE_RATE))
