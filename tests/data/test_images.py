import io
import struct
import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from cmae_reid.data.degrade import Degradation
from cmae_reid.data.images import CROP_PIXELS, convert_to_crop, decode_crop, find_images, read_crop, read_image
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.errors import ImageError

PERSON = draw_pedestrian(0, 0)
GREY = PERSON[..., 1]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP", "TIFF"])
def test_read_image_ignores_wrong_suffix_and_non_ascii_name(tmp_path, kind):
    Image.fromarray(PERSON).save(path := tmp_path / "人 é.PNG", kind)
    assert find_images(tmp_path) == [path]
    assert abs(read_image(path).astype(int) - PERSON).mean() < 6


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_read_image_converts_grey_alpha_and_16_bit(tmp_path, suffix):
    grey, bgr, path = PERSON[..., 1], PERSON[..., ::-1], tmp_path / f"image{suffix}"
    for stored in (grey, grey * np.uint16(257), bgr * np.uint16(257), np.dstack([bgr, np.full_like(grey, 255)])):
        cv2.imwrite(str(path), stored)
        np.testing.assert_array_equal(read_image(path), PERSON if stored.ndim == 3 else np.dstack([grey] * 3))


def test_read_image_applies_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PERSON)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "turned.png"), PERSON)


def read_through_every_entry_point(path):
    """The image as a path, as a Pillow image and as an upload."""
    return (
        read_image(path),
        read_crop(path),
        convert_to_crop(Image.open(path)),
        decode_crop(path.read_bytes(), "upload"),
    )


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_read_image_orientation_equals_pillow(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(PERSON).save(path := tmp_path / f"turned{suffix}", exif=exif)
    for image in read_through_every_entry_point(path):
        np.testing.assert_array_equal(image, ImageOps.exif_transpose(Image.open(path)))


def test_read_image_ignores_invalid_exif_tags(tmp_path):
    Image.fromarray(PERSON).save(garbage := tmp_path / "garbage.png", exif=b"Exif\0\0garbage!")
    for image in read_through_every_entry_point(garbage):
        np.testing.assert_array_equal(image, PERSON)
    tags = struct.pack("<HHHIIHHI4sI", 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0)  # The resolution is text.
    Image.fromarray(np.rot90(PERSON)).save(text := tmp_path / "text.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags)
    for image in read_through_every_entry_point(text):
        assert abs(image.astype(int) - PERSON).mean() < 6


@pytest.mark.parametrize(
    ("suffix", "dtype", "factor"),
    [
        (".tif", np.float32, 1 / 255),
        (".tif", np.float32, 1),
        (".tif", np.float32, 257),
        (".tif", np.int32, 1),
        (".tif", np.int32, 257),
        (".tif", np.int32, 1 << 23),
        (".tif", np.uint16, 4),
        (".png", np.uint16, 1),
        (".png", np.uint16, 16),
        (".png", np.uint16, 64),
        (".png", np.uint16, 256),
    ],
)
def test_read_image_keeps_brightness_of_16_bit_grey(tmp_path, suffix, dtype, factor):
    Image.fromarray((GREY.astype(float) * factor).astype(dtype)).save(path := tmp_path / f"deep{suffix}")
    for image in read_through_every_entry_point(path):
        np.testing.assert_array_equal(image, np.dstack([GREY] * 3))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_read_image_scales_12_bit_colour_and_dark_16_bit(tmp_path, suffix):
    path = tmp_path / f"deep{suffix}"
    cv2.imwrite(str(path), PERSON[..., ::-1] * np.uint16(16))
    np.testing.assert_array_equal(read_image(path), PERSON)
    cv2.imwrite(str(path), GREY // 8 * np.uint16(257))
    np.testing.assert_array_equal(read_image(path)[..., 0], GREY // 8)


def test_read_image_refuses_range_around_zero(tmp_path):
    Image.fromarray(GREY / np.float32(127.5) - 1).save(path := tmp_path / "signed.tif")
    with pytest.raises(ImageError, match="negative values"):
        read_image(path)


NOISE = np.random.default_rng(0).integers(0, 9, PERSON.shape, np.uint8)


@pytest.mark.parametrize("blank", [PERSON * 0, PERSON | 255, PERSON * 0 + np.uint8([0, 135, 0]), NOISE])
def test_read_image_refuses_blank_crops(tmp_path, blank):
    Image.fromarray(blank).save(path := tmp_path / "blank.jpg")
    for image in (blank, path, Image.open(path)):
        with pytest.raises(ImageError, match="blank"):
            convert_to_crop(image)


@pytest.mark.parametrize("size", [(1920, 1080), (384, 288), (704, 576)])
def test_read_image_refuses_whole_frames(size):
    with pytest.raises(ImageError, match=r"whole video frame.*`crop`"):
        convert_to_crop(cv2.resize(PERSON, size))


@pytest.mark.parametrize("size", [(1080, 1920), (1500, 1000)])
def test_read_image_warns_of_possible_frame(size, caplog):
    convert_to_crop(cv2.resize(PERSON, size))
    assert "cropped to one person" in caplog.text


def test_read_image_accepts_tiny_and_dim_real_crops(root, caplog):
    paths = [*find_images(root / "viper")[::10], *find_images(root / "caviar")[::10]]
    for image in map(read_crop, paths):
        small = Degradation(8).shrink(image) // 2
        np.testing.assert_array_equal(convert_to_crop(small), small)
    assert not caplog.text


@pytest.mark.parametrize("kind", ["JPEG", "BMP"])
def test_read_image_downscales_huge_crop(kind):
    huge = Image.fromarray(PERSON).resize((1200, 3200), Image.Resampling.NEAREST)
    huge.save(file := io.BytesIO(), kind, quality=95)
    for image in (decode_crop(file.getvalue(), "huge"), convert_to_crop(huge)):
        assert CROP_PIXELS / 4 < image.size / 3 <= CROP_PIXELS
        assert abs(cv2.resize(image, (48, 128), interpolation=cv2.INTER_AREA).astype(int) - PERSON).mean() < 2


MEASURE = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from cmae_reid.data.images import read_crop
images = list(ThreadPoolExecutor(8).map(read_crop, [Path(sys.argv[1])] * 16))
print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak memory from /proc.")
@pytest.mark.slow
def test_read_image_memory_is_constant_over_batch(tmp_path):
    Image.fromarray(PERSON).resize((3000, 8000), Image.Resampling.NEAREST).save(path := tmp_path / "photo.bmp")
    kilobytes = int(subprocess.check_output([sys.executable, "-c", MEASURE, path]))
    assert kilobytes < 500_000  # The batch at its own size would take 1,150,000.


def test_find_images_skips_metadata_files_and_link_loops(tmp_path):
    for name in ("a/1.jpg", "a/Thumbs.db", "a/._1.jpg", ".thumbnails/1.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / "a" / "1.jpg"]


@pytest.mark.parametrize("keep", [0, 10, 900])
def test_read_image_names_truncated_file(tmp_path, keep):
    Image.fromarray(PERSON).save(path := tmp_path / "cut.jpg")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ImageError, match=r"cut\.jpg"):
        read_image(path)


@pytest.mark.parametrize("domain", [9000, 12_000, 60_000])
def test_read_image_refuses_huge_image_from_header(tmp_path, domain):
    Image.fromarray(PERSON).save(path := tmp_path / "huge.bmp")
    data = path.read_bytes()
    path.write_bytes(data[:18] + struct.pack("<ii", domain, domain) + data[26:])
    with pytest.raises(ImageError, match="more than 80,000,000 pixels"):
        read_image(path)


def test_degradation_averages_pixel_blocks():
    means = PERSON.reshape(16, 8, 6, 8, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(Degradation(8).shrink(PERSON), means, atol=0.51)
    assert Degradation(8, "lanczos", jpeg=50)(PERSON).shape == PERSON.shape


def test_read_image_ignores_hot_pixel_in_deep_image(tmp_path):
    pixels = np.random.default_rng(0).integers(200, 1000, (64, 24)).astype(np.uint16)
    pixels[0, 0] = 60_000
    Image.fromarray(pixels).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(read_image(tmp_path / "deep.png")[..., 0], (pixels >> 2).clip(0, 255))


def test_find_images_skips_thumbnail_directories(tmp_path):
    for directory in ("ann", "ann/@eaDir/a.jpg", "#recycle"):
        (tmp_path / directory).mkdir(parents=True)
        (tmp_path / directory / "a.jpg").touch()
    assert find_images(tmp_path) == [tmp_path / "ann" / "a.jpg"]
