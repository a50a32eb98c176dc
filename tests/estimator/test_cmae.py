import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from cmae_reid import CMAE, CMAEError, evaluate, tuning
from cmae_reid.arrays import l2_normalise
from cmae_reid.estimator import base
from cmae_reid.estimator.spectral_solver import Spectral
from cmae_reid.estimator.training_set import TrainingSet


def compute_map(model, rows):
    gallery, bridge, probe, gallery_ids, probe_ids = rows
    return evaluate(model.encode_probe(probe), model.encode_gallery(gallery, bridge), probe_ids, gallery_ids).mean_ap


@pytest.mark.parametrize(("width", "shots"), [(24, 1), (24, 4), (1200, 1), (1200, 2)])
@pytest.mark.slow
def test_cmae_gains_from_labels_for_any_shape(draw_rows, width, shots):
    rows, new = draw_rows(60, width, shots), draw_rows(80, width, shots, first=100)
    partly = [pid if pid < 40 else None for pid in rows[3]]
    assert compute_map(CMAE().fit(*rows[:3]), new) < 0.4
    assert compute_map(CMAE().fit(*rows), new) > 0.8
    assert compute_map(CMAE().fit(*rows[:3], partly, partly), new) > 0.7


@pytest.mark.parametrize("seed", range(4))
def test_cmae_falls_back_to_label_free_on_shuffled_labels(draw_rows, seed):
    rows, new = draw_rows(90, seed=seed), draw_rows(200, seed=seed, first=100)
    shuffled = CMAE().fit(*rows[:4], np.random.default_rng(seed).permutation(rows[4]))
    assert compute_map(shuffled, new) == pytest.approx(compute_map(CMAE().fit(*rows[:3]), new), abs=0.03)


@pytest.mark.parametrize("solver", ["spectral", "paper"])
def test_cmae_round_trips_through_file(draw_rows, tmp_path, solver):
    gallery, bridge, probe, *_ = rows = draw_rows()
    model = CMAE(solver, blocks=[10, 14], block_weights=[[1, 1], [1, 3]]).fit(*rows)
    model.save(tmp_path / "model")
    loaded = CMAE.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.encode_gallery(gallery, bridge), model.encode_gallery(gallery, bridge))
    np.testing.assert_array_equal(loaded.encode_probe(probe), model.encode_probe(probe))
    assert (loaded.get_params(), loaded.params_) == (model.get_params(), model.params_)
    assert loaded.details_.keys() == model.details_.keys()


def test_cmae_params_skip_selection_and_reproduce_model(draw_rows, monkeypatch):
    rows = draw_rows()
    chosen = CMAE().fit(*rows)
    monkeypatch.delattr(base, "cross_validate")
    np.testing.assert_array_equal(CMAE(**chosen.params_).fit(*rows).encode_probe(rows[2]), chosen.encode_probe(rows[2]))


@pytest.mark.parametrize("provided", [{"unit_length": True}, {"noise": 0.01}, {"blend": 0.5}, {"tie": 7}])
def test_cmae_parameter_overrides_only_itself(draw_rows, provided):
    rows, heights = draw_rows(150), np.linspace(0, 1, 24)
    used = CMAE(**provided).fit(*rows, heights=heights).params_
    assert provided.items() <= used.items()
    assert (used["bands"], used["hubness"], used["match"]) == (4, 0.4, 1)
    assert CMAE(**provided).fit(*rows[:3]).params_["match"] == 0


@pytest.mark.slow
def test_cmae_selects_among_listed_values(draw_rows):
    gallery, bridge, probe, ids, _ = draw_rows(60)
    noise = np.random.default_rng(0).normal(size=(3, 60, 200))
    rows = np.concatenate([[gallery, bridge, probe], noise], axis=2)
    model = CMAE(match=[0, 1], blocks=[24, 200], block_weights=[[1, 100], [100, 1]]).fit(*rows, ids, ids)
    assert (model.params_["match"], model.params_["block_weights"]) == (1, [100, 1])


def test_cmae_follows_scikit_learn_conventions(draw_rows):
    model = CMAE(alpha=2, blocks=[4, 20]).fit(*draw_rows())
    copy = clone(model)
    assert copy.get_params() == model.get_params()
    with pytest.raises(NotFittedError):
        copy.encode_probe(np.ones((1, 24)))


def test_cmae_accepts_tensors_and_hashable_ids(draw_rows):
    *sets, ids, _ = draw_rows()
    sets = [rows.astype(np.float32) for rows in sets]
    expected = CMAE().fit(*sets, ids, ids).encode_probe(sets[2])
    for labels in (torch.tensor(ids), [("person", int(pid)) for pid in ids], ids.astype(str)):
        model = CMAE().fit(*map(torch.tensor, sets), labels, labels)
        np.testing.assert_array_equal(model.encode_probe(torch.tensor(sets[2])), expected)


def test_cmae_code_is_independent_of_other_rows(draw_rows):
    gallery, bridge, probe, *_ = draw_rows()
    model = CMAE().fit(gallery, bridge)
    np.testing.assert_allclose(model.encode_probe(probe[3:4]), model.encode_probe(probe)[3:4], atol=1e-5)


@pytest.mark.parametrize("blocks", [[150], [50, 100]])
@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("route", ["solve_dual", "solve_primal"])
def test_cmae_distances_are_invariant_to_basis(draw_rows, monkeypatch, blocks, repeated, route):
    rows, (gallery, bridge, probe, *_) = [*draw_rows(20, 150)], draw_rows(10, 150, first=50)
    rows[1] = rows[0] if repeated else rows[1]
    monkeypatch.setattr(Spectral, "__call__", getattr(Spectral, route))
    distances = []
    for small_width in (1000, 10):
        monkeypatch.setattr(tuning, "FULL_BASIS_WIDTH", small_width)
        model = CMAE(**vars(Spectral(noise=0.01, keep=0)), blend=0.3, unit_length=True, blocks=blocks).fit(*rows)
        distances.append(cdist(model.encode_probe(probe), model.encode_gallery(gallery, bridge)))
    np.testing.assert_allclose(*distances, atol=2e-3)


def test_cmae_learns_with_sampled_basis(draw_rows, monkeypatch):
    monkeypatch.setattr(tuning, "BASIS_ROWS", 100)
    assert compute_map(CMAE(noise=1e-3).fit(*draw_rows(60, 1200, 3)), draw_rows(80, 1200, first=100)) > 0.8


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({}, {0: np.full((40, 24), np.nan)}, "Row 0 of gallery"),
        ({}, {1: np.ones((39, 24))}, "bridge has shape"),
        ({}, {2: np.ones((40, 23))}, "probe has 23 values"),
        ({}, {2: np.ones(24)}, "probe must have shape"),
        ({}, {0: np.ones((1, 24))}, "Too few gallery rows"),
        ({}, {3: [1, 2]}, "gallery_ids has 2 values"),
        ({}, {4: None}, "both gallery_ids and probe_ids"),
        ({"solver": "magic"}, {}, "solver is 'magic'"),
        ({"noise": -1}, {}, "noise is -1"),
        ({"lambda1": 1}, {}, "no parameter lambda1"),
        ({"alpha": []}, {}, "empty list"),
        ({"blocks": [5, 5]}, {}, "add up to"),
        ({"block_weights": [-1]}, {}, "negative"),
    ],
)
def test_cmae_refuses_invalid_input(draw_rows, settings, change, message):
    with pytest.raises(CMAEError, match=message):
        CMAE(**settings).fit(*(change.get(position, rows) for position, rows in enumerate(draw_rows())))


@pytest.mark.parametrize(
    ("probes", "people", "gain"), [("low_x8", 0, 0.03), ("low_mixed", 40, 0.01), ("high", 0, -0.005)]
)
@pytest.mark.slow
def test_cmae_is_not_worse_than_cosine_on_real_embeddings(cuhk03, probes, people, gain):
    high, low, pid = cuhk03.high, getattr(cuhk03, probes), cuhk03.pid
    ids = np.where(np.isin(pid, np.unique(pid[cuhk03.train])[:people]), pid, None)
    a, b, c, d = ((cuhk03.train == train) & (cuhk03.camid == camera) for train in (True, False) for camera in (0, 1))
    model = CMAE().fit(high[a], low[a], low[b], ids[a], ids[b])
    before = evaluate(l2_normalise(low[d]), l2_normalise(high[c]), pid[d], pid[c]).mean_ap
    assert compute_map(model, (high[c], low[c], low[d], pid[c], pid[d])) > before + gain


def test_cmae_gains_from_tracks_without_labels(draw_rows):
    *sets, ids, _ = draw_rows(60, shots=4)
    new = draw_rows(80, first=100)
    tracked = CMAE().fit(*sets, gallery_tracks=ids, probe_tracks=ids[::-1])
    assert (tracked.params_["match"], tracked.params_["track"] > 0) == (0, True)
    assert compute_map(tracked, new) > compute_map(CMAE().fit(*sets), new) + 0.2


def test_cmae_quantises_large_model_without_loss(draw_rows, tmp_path, monkeypatch):
    rows, new = draw_rows(60, 3000), draw_rows(80, 3000, first=100)
    exact = CMAE().fit(*rows)
    monkeypatch.setattr("cmae_reid.estimator.quantisation.MIN_QUANTISED_WEIGHTS", 1000)
    model = CMAE(**exact.params_).fit(*rows)
    for name, item in (("exact", exact), ("bytes", model)):
        item.save(tmp_path / name)
    assert (tmp_path / "bytes").stat().st_size < (tmp_path / "exact").stat().st_size / 2
    np.testing.assert_array_equal(CMAE.load(tmp_path / "bytes").encode_probe(new[2]), model.encode_probe(new[2]))
    codes = exact.encode_probe(new[2])
    assert np.linalg.norm(model.encode_probe(new[2]) - codes) < 0.01 * np.linalg.norm(codes)


@pytest.mark.parametrize("dim", [3, None])
@pytest.mark.parametrize("unit_length", [False, True])
def test_cmae_held_out_impostor_distances_match_unseen_people(draw_rows, dim, unit_length):
    training = TrainingSet.from_arrays(*draw_rows(150, 400), heights=np.linspace(0, 1, 400))
    model = CMAE(dim=dim, unit_length=unit_length, hubness=0).fit_training_set(training, hold_out=True)
    gallery, bridge, probe, *_ = draw_rows(200, 400, first=1000)
    new = cdist(model.encode_probe(probe), model.encode_gallery(gallery, bridge))
    held_out = np.concatenate(
        [cdist(f.unseen_probes, f.unseen_gallery)[~np.eye(50, dtype=bool)] for f in model.held_out_]
    )
    assert np.quantile(held_out, 0.05) == pytest.approx(np.quantile(new[~np.eye(200, dtype=bool)], 0.05), rel=0.15)


@pytest.mark.parametrize("has_tracks", [False, True])
@pytest.mark.parametrize(("person_count", "repeat_count"), [(1, 20), (3, 5), (5, 1), (5, 20)])
@pytest.mark.slow
def test_fit_with_probes_of_few_people_is_not_worse_than_cosine(cuhk03, has_tracks, person_count, repeat_count):
    people = np.unique(cuhk03.pid[cuhk03.train])

    def select_rows(pids, camid):
        return np.flatnonzero(np.isin(cuhk03.pid, pids) & (cuhk03.camid == camid))

    gallery, probes = select_rows(people[:80], 0), select_rows(people[100 : 100 + person_count], 1).repeat(repeat_count)
    high, low = cuhk03.high, cuhk03.low_mixed
    tracks = {"probe_tracks": cuhk03.pid[probes]} if has_tracks else {}
    model = CMAE().fit(high[gallery], low[gallery], low[probes], **tracks)
    gallery, probes = select_rows(people[400:], 0), select_rows(people[400:], 1)
    pids = cuhk03.pid[probes], cuhk03.pid[gallery]
    plain = evaluate(l2_normalise(low[probes]), l2_normalise(high[gallery]), *pids)
    fitted = evaluate(model.encode_probe(low[probes]), model.encode_gallery(high[gallery], low[gallery]), *pids)
    assert fitted.mean_ap > plain.mean_ap - 0.005


@pytest.mark.parametrize("has_tracks", [False, True])
def test_probe_mean_is_not_dominated_by_one_person(has_tracks):
    probes = np.random.default_rng(0).normal(size=(100, 64))
    indices = np.concatenate([np.arange(100), np.zeros(3000, int)])
    tracks = {"probe_tracks": indices} if has_tracks else {}
    model = CMAE().fit(probes, probes + 0.1, probes[indices], **tracks)
    np.testing.assert_allclose(model.encoders_.probe_normaliser.mean, probes.mean(axis=0), atol=0.05)
