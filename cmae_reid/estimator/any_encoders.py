"""The union of the fitted encoder types, and loading one from its saved state."""

from typing import Any

from cmae_reid.estimator.encoders import Encoders, FusedEncoders, FusedPart, PlainEncoders
from cmae_reid.estimator.site_encoders import SiteEncoders

AnyEncoders = Encoders | FusedEncoders | PlainEncoders | SiteEncoders


def load_encoders(state: Any) -> AnyEncoders:
    if "cameras" in state:
        return SiteEncoders.from_state(state)
    if "experts" in state:
        parts = [FusedPart(Encoders.from_state(e["encoders"]), e["start"], e["weight"]) for e in state["experts"]]
        return FusedEncoders(parts, state["width"])
    return PlainEncoders(state["width"]) if state.keys() == {"width"} else Encoders.from_state(state)
