"""Loads any implementation of `Encoders` from its saved state."""

from typing import Any

from cmae_reid.estimator.encoders import CoupledEncoders, Encoders, FusedEncoders, FusedPart, PlainEncoders
from cmae_reid.estimator.site_encoders import SiteEncoders


def load_encoders(state: Any) -> Encoders:
    if "cameras" in state:
        return SiteEncoders.from_state(state)
    if "experts" in state:
        parts = [
            FusedPart(CoupledEncoders.from_state(part["encoders"]), part["start"], part["weight"])
            for part in state["experts"]
        ]
        return FusedEncoders(parts, state["width"])
    return PlainEncoders(state["width"]) if state.keys() == {"width"} else CoupledEncoders.from_state(state)
