"""Run the main commands of an installed wheel on synthetic people, in the current directory.

Usage: python check_wheel.py TORCHREID_CHECKPOINT
"""

import json
import subprocess
import sys
from pathlib import Path

from PIL import Image

import cmae_reid
from cmae_reid.data.degrade import Degradation
from cmae_reid.data.synthetic import draw_pedestrian

PERSON_COUNT = 40


def run_command(*arguments: str) -> str:
    """Run `cmae-reid` with `arguments`, and return its standard output."""
    command = [Path(sys.executable).with_name("cmae-reid"), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout


def write_images() -> None:
    """Write the same people as a gallery, as probes and in VIPeR's layout."""
    for person in range(PERSON_COUNT):
        near, far = draw_pedestrian(person, 0), draw_pedestrian(person, 1)
        images = {
            f"gallery/p{person}/0.png": near,
            f"probes/p{person}/0.png": Degradation(4).shrink(far),
            f"data/viper/VIPeR/cam_a/{person:03}_0.bmp": near,
            f"data/viper/VIPeR/cam_b/{person:03}_90.bmp": far,
        }
        for name, image in images.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(name)


def check_commands(checkpoint: str) -> None:
    assert Path(cmae_reid.__file__).is_relative_to(sys.prefix), "The checkout was imported instead of the wheel."
    write_images()
    domains = "--gallery", "gallery", "--probes", "probes"
    run_command("fit", *domains, "--backbone", checkpoint, "--portable", "--out", "site.cmae")
    run_command("index", "site.cmae", "gallery", "--out", "site.gallery")
    results = json.loads(run_command("search", "site.gallery", "probes", "--json"))
    correct_count = sum(result["matches"][0]["pid"] == Path(result["probe"]).parent.name for result in results)
    assert correct_count > PERSON_COUNT / 2, f"Only {correct_count} of {PERSON_COUNT} first matches are correct."

    run_command("export", "site.cmae", "--out", "exported")
    assert len(list(Path("exported").glob("*.onnx"))) == 2

    overrides = "model.load_weights", checkpoint, "data.height", "128", "data.width", "64", "data.save_dir", "log"
    run_command("train", "--config-file", "torchreid/adapt_viper_x8", "--root", "data", *overrides)
    assert cmae_reid.Matcher.load("log/viper_x8/model.cmae").has_adapters
    print(f"The wheel works on Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    check_commands(sys.argv[1])
