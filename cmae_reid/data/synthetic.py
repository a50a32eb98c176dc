"""Synthetic pedestrians, for the demo and for tests."""

import math

import cv2
import numpy as np

OCCLUSION_RATE = 0.25  # The fraction of a track's crops in which the legs are occluded.
HEIGHT, WIDTH = 128, 48
_CLOTHES = np.array(
    [(35, 35, 40), (120, 120, 125), (225, 225, 220), (45, 65, 120), (165, 45, 45), (60, 115, 75), (190, 165, 110)]
)
_CAMERA_TINTS = np.array([(1, 1, 1), (1.1, 0.95, 0.75)])
_SHADE, _LAMPLIGHT = np.array([0.7, 0.72, 0.75]), np.array([1.2, 1.0, 0.7])


def draw_person(
    image: np.ndarray, person: int, seed: int, x: int, stride: int, facing: int, colour_spread: float = 14
) -> None:
    """Paint a person on a (128, 48, 3) float image, centred at `x`.

    `facing` is 1 or -1, the side of any bag. `colour_spread` is the standard deviation of a clothing colour.
    """
    appearance = np.random.default_rng([seed, person])
    clothes = _CLOTHES[appearance.integers(len(_CLOTHES), size=4)] + appearance.normal(0, colour_spread, (4, 3))
    shirt, trousers, pattern, bag_colour = clothes.tolist()
    skin, hair = (np.array([[235, 185, 150], [110, 80, 55]]) * appearance.uniform(0.35, 1, (2, 1))).tolist()
    build, waist, stripe_choice, bag_choice = appearance.integers((8, 60, 0, 0), (13, 74, 3, 3)).tolist()
    for sign in (-1, 1):
        cv2.line(image, (x + 4 * sign, waist), (x + stride * sign, 119), trousers, 8)
        cv2.line(image, (x + build * sign, 28), (x + (build + stride // 2) * sign, 64), shirt, 4)
    cv2.rectangle(image, (x - build, 25), (x + build, waist), shirt, cv2.FILLED)
    if stripe_choice == 0:
        for y in range(30, waist, 9):
            cv2.rectangle(image, (x - build, y), (x + build, y + 2), pattern, cv2.FILLED)
    if bag_choice == 0:
        cv2.circle(image, (x + build * facing, 56), 7, bag_colour, cv2.FILLED)
    cv2.ellipse(image, (x, 14), (6, 9), 0, 0, 360, skin, cv2.FILLED)
    cv2.ellipse(image, (x, 11), (7, 7), 0, 180, 360, hair, cv2.FILLED)


def draw_background(rng: np.random.Generator, height: int, width: int, patch: int = 20) -> np.ndarray:
    """Return a (height, width, 3) float image of blurred, nearly grey patches of about `patch` pixels."""
    grid = height // patch, math.ceil(width / patch)
    patches = rng.normal(125, 30, (*grid, 1)) + rng.normal(0, 10, (*grid, 3))
    return cv2.resize(patches, (width, height), interpolation=cv2.INTER_CUBIC)


def add_sensor_noise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the float `image` with Gaussian noise added, as uint8."""
    return (image + rng.normal(0, 4, image.shape)).clip(0, 255).astype(np.uint8)


def draw_pedestrian(person: int, camera: int, seed: int = 0) -> np.ndarray:
    """Return a 128 × 48 image. Clothes depend on `person`; pose, lighting and background also on `camera`."""
    view = np.random.default_rng([seed, person, 1 + camera])
    x, stride = view.integers((20, 2), (29, 10)).tolist()
    image = draw_background(view, HEIGHT, WIDTH)
    draw_person(image, person, seed, x, stride, facing=1 - 2 * camera)
    return add_sensor_noise(
        cv2.GaussianBlur(image, (3, 3), 0) * _CAMERA_TINTS[camera % 2] * view.uniform(0.75, 1.15), view
    )


def apply_far_lighting(image: np.ndarray, lamp: float | np.ndarray) -> np.ndarray:
    """Return the float `image` desaturated, with less contrast, and tinted from shade (`lamp` 0) to warm (1)."""
    desaturated = 0.7 * image + 0.3 * image.mean(axis=2, keepdims=True)
    return (0.8 * desaturated + 20) * (_SHADE + lamp * (_LAMPLIGHT - _SHADE))


def draw_track_crop(person: int, camera: int, step: int, seed: int = 0) -> np.ndarray:
    """Return one full-resolution 128 × 48 crop of a track. `camera` is 0 for the near camera and 1 for the far one.

    The pose, the background, the lighting and the box's alignment vary with `step`, as they do along a track.
    The difficulty comes from similar clothes, illumination that differs between tracks, and occlusion.
    """
    view = np.random.default_rng([seed, person, 1 + camera, 1 + step])
    track_rng = np.random.default_rng([seed, person, 1 + camera])
    x, stride = view.integers((18, 2), (31, 10)).tolist()
    image = draw_background(view, HEIGHT, WIDTH)
    draw_person(image, person, seed, x, stride, facing=1 - 2 * camera, colour_spread=4)
    image *= track_rng.uniform(0.7, 1.2) * track_rng.normal(1, 0.07, 3)
    if view.random() < OCCLUSION_RATE:
        image[view.integers(60, 100) :] = view.uniform(40, 200)
    top, bottom = view.integers(0, 12, 2)
    image = cv2.resize(cv2.GaussianBlur(image, (3, 3), 0)[top : HEIGHT - bottom], (WIDTH, HEIGHT))
    return add_sensor_noise(
        apply_far_lighting(image, view.random()) if camera else image * view.uniform(0.75, 1.15), view
    )
