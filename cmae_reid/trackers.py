"""A model as the appearance encoder of BoxMOT's and Ultralytics' trackers. It imports neither."""

from typing import Any

import numpy as np

from cmae_reid.arrays import validate_array
from cmae_reid.data.images import convert_to_three_channels
from cmae_reid.model.matcher import Matcher


class TrackerEncoder:
    """Gives a code of unit length for each box of a BGR or grayscale frame from the camera `camid`.

    A box that cannot be used gets a code that matches nothing, so one bad detection never stops a video.
    """

    def __init__(self, matcher: Matcher, camid: object = None) -> None:
        matcher.require_input(images=True)
        self.matcher, self.camid = matcher, camid

    def get_features(self, xyxy: Any, bgr_frame: np.ndarray) -> np.ndarray:
        """Return (n, dim) codes for boxes that are given by their corners, as BoxMOT does."""
        rgb_frame = convert_to_three_channels(bgr_frame, "frame")[..., ::-1]
        return self.matcher.encode_boxes(rgb_frame, _take_coordinates(xyxy), self.camid)

    def __call__(self, bgr_frame: np.ndarray, xywh: Any) -> np.ndarray:
        """Return (n, dim) codes for boxes that are given by their centre and size, as Ultralytics' `xywh` is."""
        centres, sizes = np.hsplit(_take_coordinates(xywh), 2)
        return self.get_features(np.hstack([centres - sizes / 2, centres + sizes / 2]), bgr_frame)


def _take_coordinates(detections: Any) -> np.ndarray:
    """Trackers append columns, such as a confidence or an index, to the four coordinates."""
    rows = validate_array(detections, "boxes")
    return np.atleast_2d(rows)[:, :4] if rows.size else np.empty((0, 4))
