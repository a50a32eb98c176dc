"""From two videos and their boxes to ranked tracks, with no labels anywhere."""

import json

import numpy as np
import pytest

from cmae_reid.data.synthetic_site import film_site

pytestmark = pytest.mark.slow


def test_crop_fit_index_and_search_by_track(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    person_ids = film_site(".", person_count=30, seed=1)
    for camera, start in (("near", "2024-05-01T09:00:00Z"), ("far", "2024-05-01T09:10:00Z")):
        crop_result = cli("crop", f"{camera}.mp4", f"{camera}.txt", "--out", camera, "--start", start, "--per-track", 4)
        assert (crop_result.status, crop_result.err) == (0, "")
    fit_result = cli("fit", "--gallery", "near/manifest.csv", "--probes", "far/manifest.csv", "--out", "site.cmae")
    assert fit_result.out.count("120 images, 30 tracks, 1 camera(s), 120 unlabelled") == 2
    assert cli("index", "site.cmae", "near/manifest.csv", "--out", "site.gallery").status == 0

    results = json.loads(cli("search", "site.gallery", "far/manifest.csv", "--by-track", "-k", 1, "--json").out)
    assert sorted(result["track"] for result in results) == sorted(person_ids["far"])
    top_matches = [(result["track"], result["matches"][0]) for result in results]
    assert all(match["camid"] == "near" and "pid" not in match and "time" in match for _, match in top_matches)
    # The two cameras' track numbers are in different orders, so treating them as person ids would score about 1 in 30.
    assert (
        np.mean([person_ids["far"][track] == person_ids["near"][match["track"]] for track, match in top_matches]) > 0.5
    )
