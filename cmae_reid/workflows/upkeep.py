"""The documented import path of `prune` and `remove`."""

from cmae_reid.workflows.maintenance import prune, remove

__all__ = ["prune", "remove"]
