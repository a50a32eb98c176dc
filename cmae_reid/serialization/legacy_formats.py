"""Migration of the parts of a model file of formats 1 to 4 to the current schema."""

from typing import Any

from cmae_reid.serialization.schema import MatcherState, ModelState

RAW_FEATURE_ENCODERS = "unadapted"
"""The part of a format-3 file from the stage that holds a second pair of encoders, fitted without adapters."""


def upgrade_encoders(state: dict[str, Any]) -> Any:
    """Return the encoders' record with the keys that later formats added."""
    if "finish" not in state:  # Fused and plain encoders have not changed.
        return state
    return {"hubness": None} | state | {"finish": {"max_length": 0.0} | state["finish"]}


def upgrade_model(state: dict[str, Any]) -> ModelState:
    """Return the part "model" in the current schema. A model of plain features has no parameters."""
    return {
        "given": state.get("given", {}),
        "used": state.get("used", {}),
        "details": state.get("details", {}),
        "encoders": upgrade_encoders(state["encoders"]),
    }


def upgrade_matcher(state: dict[str, Any]) -> MatcherState:
    """Return the part "matcher" in the current schema."""
    extractor, bridge = state["extractor"], state["bridging"]
    if extractor:
        if backbone := extractor.get("backbone"):
            backbone = {"preprocessing": None, "camera_adapters": [], "precision": "f32"} | backbone
        extractor = extractor | {"backbone": backbone}
    return {
        "extractor": extractor,
        "bridging": bridge and {"jpeg": None, "enlargement": 1.0} | bridge,
        "true_matches": state.get("true_matches", []),
        "probe_codes": state["probe_codes"],
        "origin": state.get("origin", {}),
        "has_training_codes": state.get("has_training_codes", True),
        "transit_times": state.get("transit_times"),
        "training_filter": state.get("training_filter"),
    }
