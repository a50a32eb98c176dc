"""Face detection with YuNet (Wu, Peng and Yu, 2023), and alignment."""

import hashlib
import threading
from pathlib import Path

import cv2
import numpy as np

from cmae_reid.data.images import read_image
from cmae_reid.errors import ImageError, InputError
from cmae_reid.paths import resolve_file

YUNET = "hf://opencv/face_detection_yunet/face_detection_yunet_2023mar.onnx"
YUNET_SHA256 = "8f2383e4dd3cfbb4553ea8718107fc0423210dc964f9f4280604804ed2552fa4"
SEARCH_SIDES = (320, 960)  # The larger is tried only if the smaller shows no face.
SIDE = 128
# The eyes, the tip of the nose and the corners of the mouth, from the left of the picture, as (x, y).
LANDMARKS = SIDE * np.array([[0.31, 0.38], [0.69, 0.38], [0.5, 0.59], [0.345, 0.77], [0.655, 0.77]])


def _rescale_image(image: np.ndarray, factor: float) -> np.ndarray:
    size = [max(1, round(length * factor)) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR)


class FaceAligner:
    """Reads a photo and returns its main face, 128 pixels square. `detector` is YuNet's file; by default, the hub's."""

    def __init__(self, detector: str | Path | None = None) -> None:
        path = resolve_file(detector or YUNET, "face detector")
        model = path.read_bytes()
        if detector is None and hashlib.sha256(model).hexdigest() != YUNET_SHA256:
            raise InputError(f"The face detector {path} does not have the expected hash. Delete it and try again.")
        level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # OpenCV 5 warns of its own defaults.
        try:
            self._detector = cv2.FaceDetectorYN.create(str(path), "", (320, 320), 0.5)
        except cv2.error:
            raise InputError(f"{path} is not a YuNet face detector. Give face_detection_yunet_2023mar.onnx.") from None
        finally:
            cv2.utils.logging.setLogLevel(level)
        self._lock = threading.Lock()

    def detect_landmarks(self, image: np.ndarray) -> np.ndarray | None:
        """Return the (5, 2) landmarks of the face with the largest area × score, or None if there is no face."""
        for length in SEARCH_SIDES:
            factor = length / max(image.shape)
            small = cv2.cvtColor(_rescale_image(image, factor), cv2.COLOR_RGB2BGR)
            with self._lock:
                self._detector.setInputSize(small.shape[1::-1])
                _, faces = self._detector.detect(small)
            if faces is not None:
                return faces[np.argmax(faces[:, 2] * faces[:, 3] * faces[:, 14]), 4:14].reshape(5, 2) / factor
        return None

    def __call__(self, path: Path) -> np.ndarray:
        image = read_image(path)
        if (points := self.detect_landmarks(image)) is None:
            raise ImageError(f"No face was found in {path}. Replace it or, for cropped faces, skip detection.")
        # Warping does not anti-alias, so a large face is first downscaled to about its final size.
        factor = min(1.0, float(np.linalg.norm(LANDMARKS.std(axis=0)) / np.linalg.norm(points.std(axis=0))))
        affine = np.linalg.lstsq(np.column_stack([LANDMARKS, np.ones(5)]), points * factor)[0].T
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            _rescale_image(image, factor), affine, (SIDE, SIDE), flags=flags, borderMode=cv2.BORDER_REPLICATE
        )
