import numpy as np
import pytest

from cmae_reid import CMAEError, Matcher
from cmae_reid.data.degrade import Degradation
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.trackers import TrackerEncoder

pytestmark = pytest.mark.slow

BOXES = np.array([[0, 0, 48, 128], [100, 50, 112, 82], [200, 10, 248, 138]])
CROPS = [draw_pedestrian(30, 0), Degradation(4).shrink(draw_pedestrian(30, 1)), draw_pedestrian(31, 0)]


@pytest.fixture(scope="module")
def frame():
    pixels = np.zeros((200, 300, 3), np.uint8)
    for (left, top, right, bottom), crop in zip(BOXES, CROPS, strict=True):
        pixels[top:bottom, left:right] = crop
    return pixels


@pytest.fixture(params=["model_file", "site_model"])
def matcher(request):
    return Matcher.load(request.getfixturevalue(request.param))


def test_encode_boxes_equals_encode_images_of_clipped_crops(matcher, frame):
    boxes = BOXES + np.array([[-20, -5, 0, 0], [0.3, 0, 0, -0.3], [0, 0, 0, 0]])
    codes = matcher.encode_boxes(frame, boxes, "door")
    np.testing.assert_allclose(codes, matcher.encode_images(CROPS, "door"), atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(codes, axis=1), 1, atol=1e-5)
    assert codes[0] @ codes[1] > codes[2] @ codes[1]


def test_unusable_boxes_get_codes_that_match_nothing(matcher, frame):
    unusable = [[5, 5, 30, 5], [60, 150, 90, 190], [400, 0, 450, 90], [np.nan, 0, 9, 9], [30, 90, 5, 5], [5, 5, 30, 5]]
    codes = matcher.encode_boxes(frame, [*unusable, *BOXES])
    np.testing.assert_allclose(np.linalg.norm(codes, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose(codes[6:], matcher.encode_boxes(frame, BOXES), atol=1e-5)
    assert np.triu(codes @ codes.T, 1)[:6].max() < 6 / matcher.dim**0.5


def test_tracker_encoder_takes_both_conventions(matcher, frame):
    encoder, expected = TrackerEncoder(matcher, "door"), matcher.encode_boxes(frame, BOXES, "door")
    bgr_frame = frame[..., ::-1].copy()
    xywh = np.column_stack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2], np.arange(3)])
    np.testing.assert_allclose(encoder.get_features(BOXES, bgr_frame), expected, atol=1e-5)
    np.testing.assert_allclose(encoder(bgr_frame, xywh), expected, atol=1e-5)
    assert encoder(bgr_frame, []).shape == (0, matcher.dim)


def test_tracker_encoder_takes_grayscale_frames(matcher, frame):
    encoder, gray = TrackerEncoder(matcher, "door"), frame[..., 1]
    expected = encoder.get_features(BOXES, np.dstack([gray] * 3))
    for pixels in (gray, gray[..., None], gray.astype(np.uint16) << 8):
        np.testing.assert_allclose(encoder.get_features(BOXES, pixels), expected, atol=1e-5)
    np.testing.assert_allclose(matcher.encode_images([gray[:128, :48]], "door"), expected[:1], atol=1e-5)


def test_encode_boxes_refuses_wrong_shapes(matcher, frame):
    with pytest.raises(CMAEError, match="shape \\(n, 4\\)"):
        matcher.encode_boxes(frame, np.zeros((2, 6)))
    with pytest.raises(CMAEError, match="RGB bytes"):
        matcher.encode_boxes(frame / 255, BOXES)
