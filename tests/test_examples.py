"""The scripts in examples/ run."""

import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from cmae_reid import Matcher

pytestmark = pytest.mark.slow


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / name))


def test_site_example_links_and_searches(site_directory, tmp_path, monkeypatch):
    table = pd.read_csv(site_directory / "manifest.csv").query("track % 100 < 10")
    table.assign(path=[site_directory / path for path in table["path"]]).to_csv(tmp_path / "manifest.csv", index=False)
    names = run_example(monkeypatch, "link_site.py", tmp_path / "manifest.csv")
    assert len(names["people"]) == 30
    assert names["matches"].loc[0, ["camid", "track"]].tolist() in (["hall", "100"], ["yard", "200"])


def test_torchreid_example_saves_adapted_model(osnet, image_directory, tmp_path, monkeypatch):
    for domain in ("gallery", "probes"):
        for directory in sorted((image_directory / domain).iterdir())[:8]:
            shutil.copytree(directory, tmp_path / domain / directory.name)
    arguments = osnet, tmp_path / "gallery", tmp_path / "probes", tmp_path / "adapted.cmae"
    matches = run_example(monkeypatch, "adapt_torchreid_model.py", *arguments)["matches"]
    assert Matcher.load(tmp_path / "adapted.cmae").extractor.backbone is not None
    assert (matches["pid"] == [Path(probe).parent.name for probe in matches["probe"]]).mean() > 0.8
