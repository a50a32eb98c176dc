"""Three videos of synthetic people with a tracker's boxes, for the tutorial and for tests."""

from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np

from cmae_reid.data.synthetic import HEIGHT, WIDTH, apply_far_lighting, draw_background, draw_person
from cmae_reid.serialization.atomic_write import StrPath

FRAME_HEIGHT, FRAME_WIDTH = 288, 384
FPS = 5
CROSSING_FRAME_COUNT = 18  # Frames for which each person is visible.
ENTRY_INTERVAL_FRAMES = 4  # Frames between the entries of consecutive people.
DOWNSCALE_FACTORS = {"near": 1, "hall": 2, "far": 4}

Box = tuple[int, int, int, int, int]
"""The track, and the left, top, width and height."""


def _paste_figure(frame: np.ndarray, figure: np.ndarray, left: int, top: int) -> None:
    """Copy the non-NaN pixels of `figure` into `frame`, clipped at the left and right edges."""
    start_column, end_column = max(0, -left), min(WIDTH, FRAME_WIDTH - left)
    visible_region = figure[:, start_column:end_column]
    np.copyto(
        frame[top : top + HEIGHT, left + start_column : left + end_column],
        visible_region,
        where=~np.isnan(visible_region),
    )


def _render_frames(camera: str, person_ids: list[int], seed: int) -> Iterator[tuple[np.ndarray, list[Box]]]:
    """Yield each frame and its boxes. People enter in the order of `person_ids`, and track ids count from 1."""
    rng, downscale_factor = np.random.default_rng([seed, DOWNSCALE_FACTORS[camera]]), DOWNSCALE_FACTORS[camera]
    background_pixels = draw_background(rng, FRAME_HEIGHT, FRAME_WIDTH, patch=48).astype(np.float32)
    top_offsets = rng.integers(4, FRAME_HEIGHT - HEIGHT - 4, len(person_ids)).tolist()
    illumination = np.linspace(0, 1, FRAME_WIDTH)[:, None]
    for frame_number in range(ENTRY_INTERVAL_FRAMES * (len(person_ids) - 1) + CROSSING_FRAME_COUNT):
        frame, boxes = background_pixels.copy(), []
        for person_index, (person, top) in enumerate(zip(person_ids, top_offsets, strict=True)):
            step = frame_number - ENTRY_INTERVAL_FRAMES * person_index
            if not 0 <= step < CROSSING_FRAME_COUNT:
                continue
            left = step * FRAME_WIDTH // (CROSSING_FRAME_COUNT - 1) - WIDTH // 2
            figure = np.full((HEIGHT, WIDTH, 3), np.nan, np.float32)
            draw_person(figure, person, seed, WIDTH // 2, 2 + 3 * (step % 3), facing=1 if camera == "near" else -1)
            _paste_figure(frame, figure, left, top)
            x, y, width, height = (np.array([left, top, WIDTH, HEIGHT]) + rng.integers(-3, 4, 4)) // downscale_factor
            boxes.append((person_index + 1, x, y, width, height))
        camera_frame: np.ndarray = cv2.resize(
            frame, None, fx=1 / downscale_factor, fy=1 / downscale_factor, interpolation=cv2.INTER_AREA
        )
        if camera == "far":
            camera_frame = apply_far_lighting(camera_frame, illumination[::downscale_factor])
        yield camera_frame.clip(0, 255).astype(np.uint8), boxes


def film_site(output_directory: StrPath, person_count: int = 40, seed: int = 0) -> dict[str, dict[str, int]]:
    """Write near.mp4, hall.mp4 and far.mp4, in which the same people walk past, and a text file of boxes for each.

    People are 128 pixels tall on the near camera and 64 on the hall camera, and appear in the same order on both. They
    are 32 pixels tall on the far camera, whose order and illumination differ.

    Returns:
        For each camera, the person id of each track. The files do not contain these ids.
    """
    output_directory = Path(output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)
    orders = {"near": list(range(person_count)), "hall": list(range(person_count))}
    orders["far"] = np.random.default_rng(seed).permutation(person_count).tolist()
    for camera, order in orders.items():
        with (
            av.open(output_directory / f"{camera}.mp4", "w") as video,
            (output_directory / f"{camera}.txt").open("w") as box_file,
        ):
            stream = video.add_stream("mpeg4", FPS, options={"qmin": "2", "qmax": "2"})
            stream.codec_context.height, stream.codec_context.width = (
                FRAME_HEIGHT // DOWNSCALE_FACTORS[camera],
                FRAME_WIDTH // DOWNSCALE_FACTORS[camera],
            )
            for frame_number, (frame, boxes) in enumerate(_render_frames(camera, order, seed), 1):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
                box_file.writelines(f"{frame_number},{','.join(map(str, box))},1,-1,-1,-1\n" for box in boxes)
            video.mux(stream.encode())
    return {camera: {str(track): person for track, person in enumerate(order, 1)} for camera, order in orders.items()}
