"""Floors on real images of people whom the classifiers never saw, with the plain embedding of OSNet.

They are tight enough that the linker fails one without its switches, camera means, levels, frequent people, limit on
references, delay prior, expectation-maximisation, own transit times or overlaps.
"""

from itertools import pairwise

import numpy as np
import pytest

from cmae_reid import TrackLinker
from cmae_reid.arrays import l2_normalise
from cmae_reid.backbones import load_backbone
from cmae_reid.data.samples import map_images
from cmae_reid.data.sources import read_site
from cmae_reid.linking.metrics import score_links
from cmae_reid.workflows.crop import crop

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def backbone(osnet):
    return load_backbone(osnet)


@pytest.fixture(scope="module")
def pku(root, backbone):
    """(74 people, 2 cameras, 8 views, 512) embeddings."""
    return map_images(backbone, sorted(root.glob("pku_reid/images/*.png"))).reshape(74, 2, 8, -1)


def link_pku(pku, people, cameras, views=None, times=None):
    """Link one track for each of `people` and `cameras`, with the (tracks, crops) `views` or with all eight."""
    views = np.tile(np.arange(8), (len(people), 1)) if views is None else views
    rows = np.arange(len(people)).repeat(views.shape[1])
    codes = pku[people[rows], cameras[rows], views.ravel()]
    labels = TrackLinker().fit_predict(
        codes, camid=cameras[rows], track=rows, time=None if times is None else times[rows]
    )
    return labels[:: views.shape[1]]


def check_floors(labels, people, min_precision, min_recall):
    scores = score_links(labels, people)
    assert scores.precision >= min_precision and scores.recall >= min_recall, scores


def test_people_who_pass_once_stay_apart(pku):
    people = np.arange(74)
    assert len(set(link_pku(pku, people, people % 2))) >= 71


def test_people_are_linked_across_cameras_by_appearance(pku):
    people, cameras = np.divmod(np.arange(148), 2)
    check_floors(link_pku(pku, people, cameras), people, 0.97, 0.62)


@pytest.mark.parametrize("clock_offset", [0, 20_000])
def test_delays_link_people_whose_appearance_is_unclear(pku, clock_offset):
    """Without an offset, 20 people show nearness in time. With one, only a table from many people explains it."""
    rng, (people, cameras) = np.random.default_rng(0), np.divmod(np.arange(148 if clock_offset else 40), 2)
    times = 1.7e9 + 200 * people + cameras * rng.normal(20 + clock_offset, 3, len(people))
    views = None if clock_offset else rng.permuted(np.tile(np.arange(8), (len(people), 1)), axis=1)[:, :2]
    check_floors(link_pku(pku, people, cameras, views, times), people, 0.97, 0.93)


@pytest.mark.parametrize("track_count", [4, 30, 500])
def test_only_person_of_site_is_one_person(pku, track_count):
    views = np.random.default_rng(0).permuted(np.tile(np.arange(8), (track_count, 1)), axis=1)[:, :4]
    assert len(set(link_pku(pku, np.full(track_count, 5), np.zeros(track_count, int), views))) == 1


def test_frequent_person_is_linked_among_visitors(pku):
    """The plain embedding does not match this person across the two cameras, which halves the recall."""
    rng, people = np.random.default_rng(0), np.append(np.arange(1, 40), np.zeros(60, int))
    views = rng.permuted(np.tile(np.arange(8), (len(people), 1)), axis=1)[:, :4]
    check_floors(link_pku(pku, people, np.arange(len(people)) % 2, views), people, 0.97, 0.45)


@pytest.fixture(scope="module")
def pets(root, backbone, tmp_path_factory):
    """A real tracker's crops, their embeddings, and the person whose true box has an IoU of 0.5 with each, or 0."""
    directory, output_directory = root / "mot15" / "PETS09-S2L1", tmp_path_factory.mktemp("pets")
    crop(directory / "video.avi", directory / "tracker.txt", output_directory, start="2024-05-01T09:00:00Z", fps=7)
    samples = read_site(output_directory).samples
    truth, tracked = (np.loadtxt(directory / name, delimiter=",") for name in ("gt.txt", "tracker.txt"))
    people_by_id = dict(np.loadtxt(directory / "people.csv", int, delimiter=",", skiprows=1).tolist())
    people = np.zeros(len(samples), int)
    for row, sample in enumerate(samples):
        frame, track = int(sample.key[-10:-4]), int(sample.track.partition("part")[0])
        (box,), others = tracked[(tracked[:, :2] == (frame, track)).all(axis=1), 2:6], truth[truth[:, 0] == frame]
        sides = np.minimum(box[:2] + box[2:], others[:, 2:4] + others[:, 4:6]) - np.maximum(box[:2], others[:, 2:4])
        overlaps = sides.clip(0).prod(axis=1)
        ious = overlaps / (box[2:].prod() + others[:, 4:6].prod(axis=1) - overlaps)
        people[row] = people_by_id[others[ious.argmax(), 1]] if ious.max() >= 0.5 else 0
    return samples, l2_normalise(map_images(backbone, samples)), people


def test_fragments_and_switches_of_real_tracker_are_linked(pets):
    samples, codes, people = pets
    _, tracks, links = TrackLinker().link_samples(codes, samples)
    check_floors(links.people[tracks.sample_tracks][people > 0], people[people > 0], 0.96, 0.18)
    for person in np.unique(links.people):
        spans = sorted(
            zip(*(times[links.people == person] for times in (tracks.start_times, tracks.end_times)), strict=True)
        )
        assert all(earlier[1] < later[0] for earlier, later in pairwise(spans))
