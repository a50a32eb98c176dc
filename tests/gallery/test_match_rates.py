"""Verdicts and stated true-match rates, against the rates that fresh probes of enrolled people get."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from cmae_reid import CMAE, Gallery
from cmae_reid.arrays import l2_normalise
from cmae_reid.data.samples import Sample, Source
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.model.domains.fit import fit_matchers
from cmae_reid.model.fit_options import FitOptions
from cmae_reid.model.site.fit import fit_site
from cmae_reid.server.app import create_app
from cmae_reid.workflows.index import index
from cmae_reid.workflows.search import search

DIM, PEOPLE = 24, 150
SHARP, TINY = 128 * 48, 32 * 12
NOISE = {"door": 0.4, "hall": 0.4, "dim": 0.85, "far": 2.0}


class World:
    """People whose codes have more noise on some cameras, and a gallery of them."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.identities, self.gallery = self.rng.normal(size=(PEOPLE, DIM)), Gallery(DIM)

    def draw_codes(self, people, noise):
        return l2_normalise(self.identities[people] + noise * self.rng.normal(size=(len(people), DIM)))

    def enrol_people(self, camid, people=range(PEOPLE), count=2, area=SHARP, noise=None, track="", time=None):
        pids = np.repeat(people, count)
        keys = [str(len(self.gallery) + row) for row in range(len(pids))]
        tracks = [f"{pid}{track}" for pid in pids]
        self.gallery.add(self.draw_codes(pids, noise or NOISE[camid]), keys, pids, camid, tracks, time, area)
        return self

    def search_people(self, camid, area=SHARP, noise=None, **options):
        """Return the hits, and the share of searches that accept the right person."""
        pids = np.arange(PEOPLE).repeat(3)
        codes = self.draw_codes(pids, noise or NOISE[camid])
        options = {"own_camid": camid, "probe_camid": camid, "probe_areas": area} | options
        hits = self.gallery.search(codes, false_match_rate=0.1, **options)
        return hits, (hits.accepted & (hits.pids == pids.astype(str)[:, None])).any(axis=1).mean()

    def search_strangers(self, camid, count=30, area=SHARP, offset=0, **options):
        codes = l2_normalise(self.rng.normal(size=(count, DIM)) + offset)
        hits = self.gallery.search(codes, false_match_rate=0.1, probe_camid=camid, probe_areas=area, **options)
        return set(hits.verdicts) - {"match"}


def assert_no_estimate(hits):
    assert np.isnan(hits.true_match_rates).all()
    assert set(hits.verdicts) - {"match"} == {"cannot tell"}


@pytest.mark.parametrize(("camid", "verdict"), [("hall", "no match"), ("dim", "no match"), ("far", "cannot tell")])
def test_rate_and_verdict_follow_probe_camera(camid, verdict):
    world = World().enrol_people("door").enrol_people(camid)
    hits, found = world.search_people(camid)
    np.testing.assert_allclose(hits.true_match_rates, found, atol=0.1)
    assert world.search_strangers(camid, own_camid=camid) == {verdict}


def test_other_cameras_are_no_evidence():
    world = World().enrol_people("door", track="a").enrol_people("door", track="b").enrol_people("hall")
    assert_no_estimate(world.search_people("far")[0])
    assert world.search_strangers(None) == {"cannot tell"}
    assert world.search_strangers("Door") == {"no match"}


def test_other_sizes_are_no_evidence():
    world = World().enrol_people("door").enrol_people("hall")
    assert_no_estimate(world.search_people("hall", TINY, noise=2)[0])
    assert world.search_strangers("hall", area=None) == {"cannot tell"}
    hits, found = world.enrol_people("hall", area=TINY, noise=2).search_people("hall", TINY, noise=2)
    np.testing.assert_allclose(hits.true_match_rates, found, atol=0.1)


@pytest.mark.parametrize(("delay", "verdict"), [(5, "cannot tell"), (5000, "no match")])
def test_fragments_of_one_pass_are_no_evidence(delay, verdict):
    world = World().enrol_people("door", track="a", time=1.7e9).enrol_people("door", track="b", time=1.7e9 + delay)
    assert world.search_strangers("door") == {verdict}


@pytest.mark.parametrize("others", [{"camid": "far"}, {"camid": "door", "area": TINY, "noise": 2}])
def test_evidence_does_not_cover_people_enrolled_from_other_views(others):
    world = World().enrol_people("door", range(50)).enrol_people("hall", range(50))
    assert_no_estimate(world.enrol_people(people=range(50, PEOPLE), **others).search_people("hall")[0])


def test_rate_accounts_for_entry_count():
    world = World().enrol_people("dim", range(60), count=8).enrol_people("hall", range(60), count=4, noise=0.85)
    hits, found = world.enrol_people("dim", range(60, PEOPLE), count=1).search_people("hall", noise=0.85)
    np.testing.assert_allclose(hits.true_match_rates, found, atol=0.1)


def test_rate_is_not_stated_if_own_camera_has_no_evidence():
    hits, found = World().enrol_people("far").enrol_people("hall").search_people("hall", own_camid=None)
    assert found > 0.9 and np.isnan(hits.true_match_rates).all()


def test_rate_is_not_stated_for_few_people():
    world = World().enrol_people("dim", range(20)).enrol_people("hall", range(20), noise=0.85)
    assert np.isnan(world.search_people("hall", noise=0.85)[0].true_match_rates).all()


def test_unknown_size_needs_batch_that_resembles_evidence():
    world = World().enrol_people("door", area=None).enrol_people("hall", area=None)
    assert world.search_strangers("hall", 100, None) == {"no match"}
    assert world.search_strangers("hall", 10, None) == {"cannot tell"}
    assert world.search_strangers("hall", 100, None, offset=0.3) == {"cannot tell"}


def create_source(cuhk03, features, mask):
    labels = zip(cuhk03.pid[mask].astype(str).tolist(), cuhk03.camid[mask].astype(str).tolist(), strict=True)
    return Source([Sample(str(row), pid, camid, pid) for row, (pid, camid) in enumerate(labels)], features[mask])


def create_gallery(matcher, cuhk03, features, mask):
    gallery = Gallery(matcher.dim)
    codes = matcher.encode_gallery(features[mask], camid=cuhk03.camid[mask])
    gallery.add(codes, map(str, np.flatnonzero(mask)), cuhk03.pid[mask], cuhk03.camid[mask])
    return gallery


def search_cuhk03(matcher, gallery, cuhk03, features, mask):
    """Return the stated rates, and the share of searches that accept the right person."""
    hits = gallery.search(matcher.encode_probe(features[mask], camid=1), own_camid=1, false_match_rate=0.3)
    is_found = (hits.accepted & (hits.pids == cuhk03.pid[mask].astype(str)[:, None])).any(axis=1)
    return hits.true_match_rates[~np.isnan(hits.true_match_rates)], is_found.mean()


@pytest.mark.slow
def test_site_model_states_rate_only_for_unseen_tracks_of_same_size(cuhk03):
    ranks, is_even = np.unique(cuhk03.pid, return_inverse=True)[1], np.arange(len(cuhk03.pid)) % 2 == 0
    is_entry, is_training = is_even | (cuhk03.camid == 0), ranks < 100
    is_enrolled, site = (ranks >= 100) & (ranks < 250), create_source(cuhk03, cuhk03.high, is_training & is_entry)
    matcher = fit_site(site, None).matcher

    def search_people(matcher, people, features):
        gallery = create_gallery(matcher, cuhk03, cuhk03.high, people & is_entry)
        return search_cuhk03(matcher, gallery, cuhk03, features, people & ~is_entry)

    stated, found = search_people(matcher, is_enrolled, cuhk03.high)
    assert stated.mean() == pytest.approx(found, abs=0.1)
    assert not len(search_people(matcher, is_enrolled, cuhk03.low_x8)[0])
    assert not len(search_people(matcher, is_training, cuhk03.high)[0])
    assert not len(search_people(replace(matcher, training_filter=None), is_enrolled, cuhk03.high)[0])


@pytest.mark.slow
def test_two_domain_model_states_rate_only_for_probes_like_those_of_fit(cuhk03):
    high, small, tiny = (rows[:, :128] for rows in (cuhk03.high, cuhk03.low_mixed, cuhk03.low_x8))
    ranks, is_near = np.unique(cuhk03.pid, return_inverse=True)[1], cuhk03.camid == 0
    is_training, is_enrolled = ranks < 350, (ranks >= 350) & (ranks < 500)
    near, bridge = (create_source(cuhk03, rows, is_training & is_near) for rows in (high, small))
    far, estimators = create_source(cuhk03, small, is_training & ~is_near), [CMAE(match=0.0), CMAE(unit_length=True)]
    matcher, overfitted = (fit.matcher for fit in fit_matchers(near, far, None, estimators, FitOptions(bridge=bridge)))

    def search_people(matcher, entry_features, probe_features):
        gallery = create_gallery(matcher, cuhk03, entry_features, is_enrolled & is_near)
        return search_cuhk03(matcher, gallery, cuhk03, probe_features, is_enrolled & ~is_near)

    stated, found = search_people(matcher, high, small)
    assert stated.mean() == pytest.approx(found, abs=0.15)
    assert not len(search_people(matcher, high, tiny)[0])
    assert not len(search_people(matcher, tiny, small)[0])
    assert not len(search_people(overfitted, high, small)[0])  # Its own people's rate is far above that of others.


@pytest.mark.slow
def test_command_and_server_use_camera_and_size_of_images(site_model, tmp_path):
    for person, (view, camid) in ((person, view) for person in range(40, 70) for view in ((0, "door"), (2, "hall"))):
        (directory := tmp_path / "list" / camid / f"p{person}").mkdir(parents=True)
        Image.fromarray(draw_pedestrian(person, view)).save(directory / "0.png")
    index(site_model, tmp_path / "list", tmp_path / "gallery", layout="{camera}/{person}")
    shutil.rmtree(tmp_path / "list")
    stranger = Image.fromarray(draw_pedestrian(90, 2))
    stranger.save(tmp_path / "sharp.png")
    stranger.reduce(4).save(tmp_path / "tiny.png")

    cases = [
        ("sharp.png", "hall", "no match"),
        ("tiny.png", "hall", "cannot tell"),
        ("sharp.png", "yard", "cannot tell"),
    ]
    with Gallery.open(tmp_path / "gallery") as gallery:
        client = TestClient(create_app(gallery, "token"), headers={"authorization": "Bearer token"})
        for name, camid, verdict in cases:
            options = {"probe_camera": camid, "other_cameras": True, "false_match_rate": 0.1}
            (result,) = search(tmp_path / "gallery", tmp_path / name, **options).results
            answer = client.post("/search", files={"images": (tmp_path / name).read_bytes()}, params=options).json()
            assert (result["verdict"], answer["verdict"]) == (verdict, verdict)
