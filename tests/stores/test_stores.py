"""One suite for both stores: a file, and a Milvus server."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from cmae_reid import CMAE, CMAEError, Gallery, Matcher
from cmae_reid.gallery import indexing
from cmae_reid.serialization.container import pack_container
from cmae_reid.stores import milvus_store
from cmae_reid.stores.entries import Entry
from cmae_reid.workflows.index import index, remove
from cmae_reid.workflows.info import info
from cmae_reid.workflows.search import search

pytestmark = pytest.mark.slow

MAY = 1_714_521_600  # 2024-05-01T00:00Z
ODD_LABELS = ['" or id != "', "') or (1 == 1", "a\\", "{pid}", "%", "a,b", "\n", "é\udce9", "x" * 3000]


@pytest.fixture(scope="module")
def model(draw_rows, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model"
    CMAE(noise=0.1, dim=6).fit(*draw_rows()).save(path)
    return path


@pytest.fixture
def export(draw_rows, tmp_path):
    """Ten people with three rows each, over three cameras and thirty days."""
    rows, numbers = draw_rows(10, shots=3, first=100)[0], np.arange(30)
    labels = {"pid": [f"p{n // 3}" for n in numbers], "camid": numbers % 3 + 1, "time": MAY + 86_400 * numbers}
    np.savez(tmp_path / "export.npz", features=rows, keys=[f"k{n}" for n in numbers], **labels)
    return tmp_path / "export.npz"


def list_keys(index):
    return {entry.key for entry in Gallery.open(index).entries()}


def test_spellings_come_from_stored_entries(location):
    with Gallery.open(location, 2) as gallery:
        gallery.add(np.eye(2), ["a", "b"], ["Bob", "Cy"], ["Cam 2", "door"], areas=[100, 200])
        with gallery.lock_for_reading():
            assert gallery.spellings.resolve_entry(Entry("c", "BOB", "c2"))[1:3] == ("Bob", "Cam 2")
            assert gallery.spellings.resolve_entry(Entry("c", "Di", "c3"))[1:3] == ("Di", "c3")
        assert [entry.area for entry in gallery.entries()] == [100, 200]


def test_store_with_two_writers_equals_dictionary(location):
    rng, writers, expected = np.random.default_rng(0), [Gallery.open(location, 5) for _ in range(2)], {}
    for step in range(12):
        writer, reader = writers[:: 1 if step % 3 else -1]
        new = {f"{step}/{n} é": rng.normal(size=5) for n in range(rng.integers(1, 8))}
        writer.add(np.array([*new.values()]), new)
        expected |= new
        removed = rng.permutation(list(expected))[: rng.integers(len(expected))][:3].tolist()
        assert reader.remove(removed) == len(removed)
        expected = {key: code for key, code in expected.items() if key not in removed}
        probes = rng.normal(size=(3, 5))
        hits, distances = writer.search(probes, k=8), cdist(probes, [*expected.values()])
        assert hits.keys.tolist() == np.array([*expected])[distances.argsort(axis=1)[:, :8]].tolist()
        np.testing.assert_allclose(hits.distances, np.sort(distances)[:, :8], rtol=1e-4)
    assert list_keys(location) == set(expected)


def test_store_filters_equal_plain_loop(location):
    rng = np.random.default_rng(0)
    codes, probes = rng.normal(size=(400, 4)), rng.normal(size=(5, 4))
    pids, camids = rng.choice([None, *range(7)], 400), rng.choice([None, 1, 2, 3], 400)
    times = np.where(rng.random(400) < 0.2, np.nan, MAY + rng.integers(100, size=400))
    gallery = Gallery.open(location, 4)
    gallery.add(codes, map(str, range(400)), pids, camids, times=times)
    cases = [
        ({"camid": 2}, camids == 2),
        ({"camid": ["c1", "003"]}, (camids == 1) | (camids == 3)),
        ({"exclude_camid": "1, 2"}, (camids != 1) & (camids != 2)),
        ({"since": MAY + 90}, times >= MAY + 90),
        ({"until": "2024-05-01T00:00:20Z", "exclude_camid": 3}, (times <= MAY + 20) & (camids != 3)),
        ({"since": MAY + 7, "until": MAY + 7}, times == MAY + 7),
        ({"since": MAY + 1000}, times < 0),
    ]
    for options, allowed in cases:
        for by_person in (False, True):
            hits = gallery.search(probes, 9, by_person, **options)
            for keys, order in zip(hits.keys, cdist(probes, codes).argsort(axis=1), strict=True):
                best = {}
                for row in order[allowed[order]]:
                    best.setdefault(pids[row] if by_person and pids[row] is not None else str(row), str(row))
                assert keys.tolist() == [*best.values()][:9], (options, by_person)
    with pytest.raises(CMAEError, match="Camera 4 is not in this gallery: its cameras are 1, 2, 3"):
        gallery.search(probes, exclude_camid=[1, 4])


def test_store_treats_labels_as_data(location):
    gallery, codes = Gallery.open(location, 2), np.arange(2.0 * len(ODD_LABELS)).reshape(-1, 2)
    gallery.add(codes, ODD_LABELS, ODD_LABELS, ODD_LABELS, ODD_LABELS)
    for left, label in enumerate(ODD_LABELS[::-1]):
        hits = gallery.search(codes[0], camid=label)
        assert [field.tolist() for field in (hits.keys, hits.pids, hits.camids, hits.tracks)] == [[[label]]] * 4
        assert gallery.remove(pids=[label]) == 1
        assert len(gallery) == len(ODD_LABELS) - left - 1


def test_store_supports_every_command(location, model, export, cli, assert_refused):
    assert "30 added" in cli("index", model, export, "--out", location).out
    assert "0 added, 0 changed, 30 unchanged" in cli("index", model, export, "--out", location).out
    assert (
        Matcher.load(location).encoders.model_id == CMAE.load(location).encoders_.model_id == info(model)["model"]["id"]
    )
    attributes = json.loads(cli("info", location, "--json").out)
    assert (attributes["format"], attributes["entries"], attributes["people"]) == (5, 30, 10)
    assert attributes["cameras"] == {"1": 10, "2": 10, "3": 10}
    assert "people: 10" in cli("info", location).out

    filters = (
        "--exclude-camera",
        "c1",
        "--exclude-camera",
        "002",
        "--since",
        "2024-05-10T00:00Z",
        "--until",
        MAY + 1.3e6,
    )
    (first, *_) = json.loads(cli("search", location, export, "--json", *filters).out)
    assert {(match["key"], match["camid"]) for match in first["matches"]} == {("k11", "3"), ("k14", "3")}

    assert_refused("'nobody' is not in", "index", "--out", location, "--remove", "k29", "--remove-person", "nobody")
    removal = "--remove", "k29", "--remove-person", "p5", "--remove-before", "2024-05-03T00:00Z"
    assert "6 removed" in cli("index", "--out", location, *removal).out
    left = sorted(f"k{n}" for n in range(2, 29) if n // 3 != 5)
    assert cli("info", location, "--keys").out.split() == left
    repeated = cli("index", model, export, "--out", location)
    assert "0 added" in repeated.out
    assert "6 were kept out" in repeated.err
    assert "6 added" in cli("index", model, export, "--out", location, "--readmit").out
    assert "30 removed" in cli("index", "--out", location, "--keep-days", 30).out


def test_store_copy_keeps_results_and_tombstones(location, model, export, tmp_path):
    index(model, export, first := tmp_path / "first")
    remove(first, people=["p0"])
    index(first, first, location)
    index(location, location, last := tmp_path / "last")
    assert Gallery.open(last).entries() == Gallery.open(first).entries()
    assert search(last, [export]) == search(first, [export])
    assert index(model, export, last).kept_out == 3


def test_store_round_trips_chunked_model(location, monkeypatch):
    monkeypatch.setattr(milvus_store, "MODEL_PIECE_BYTES", 1000)
    matcher = Matcher.load(Path(__file__).parents[1] / "released" / "format-2.gallery")
    Gallery.open(location, matcher.dim).attach(matcher)
    packed = [b"".join(pack_container(one.to_parts())) for one in (matcher, Matcher.load(location))]
    assert len(packed[0]) > milvus_store.PIECES_PER_CALL * 1000
    assert packed[0] == packed[1]


def test_store_names_missing_gallery_without_creating_it(location, assert_refused, model, export):
    for command in (("info", location), ("search", location, export), ("index", "--out", location, "--remove", "k1")):
        assert_refused(location, *command)
    assert_refused("does not exist", "index", model, "nowhere.npz", "--out", location)
    assert_refused(location, "info", location)


def test_milvus_outage_is_named_and_rerun_resumes(milvus, model, export, cli, assert_refused, monkeypatch):
    index, encode = milvus.allocate_address(), indexing.encode_source

    def split_into_halves(matcher, source, gallery, rows, scheduler):
        yield from encode(matcher, source, gallery, rows[:15], scheduler)
        milvus.kill()
        yield from encode(matcher, source, gallery, rows[15:], scheduler)

    start = time.monotonic()
    with monkeypatch.context() as patch:
        patch.setattr(indexing, "encode_source", split_into_halves)
        patch.setattr(indexing, "CHECKPOINT_SECONDS", 0)
        patch.setattr(milvus_store, "CONNECT_TIMEOUT_SECONDS", 0.5)
        try:
            assert_refused(f"did not answer at {index}", "index", model, export, "--out", index)
            assert_refused(f"did not answer at {index}", "info", index)
        finally:
            milvus.start()
    assert time.monotonic() - start < milvus_store.CALL_TIMEOUT_SECONDS
    assert "15 added, 0 changed, 15 unchanged" in cli("index", model, export, "--out", index).out


def test_milvus_search_is_exact_until_recall_is_set(milvus, monkeypatch):
    monkeypatch.setattr(milvus_store, "MIN_ENTRIES", 1000)
    rng, address = np.random.default_rng(0), milvus.allocate_address()
    codes, (sample, probes) = rng.normal(size=(3000, 16)), rng.normal(size=(2, 60, 16))
    gallery, truth = Gallery.open(address, 16), cdist(probes, codes).argsort(axis=1)[:, :10]
    gallery.add(codes, map(str, range(3000)))
    client, name = milvus_store.MilvusClient(f"http://127.0.0.1:{milvus.port}"), address.rpartition("/")[2]
    for step in (client.flush, client.release_collection, client.load_collection):  # Only then is there an index.
        step(name)

    def compute_recall():
        found = Gallery.open(address).search(probes).keys.astype(int)
        return np.mean([np.isin(*pair) for pair in zip(truth, found, strict=True)])

    assert compute_recall() == 1
    gallery.recall = 0.8
    gallery.calibrate(sample)
    assert 0.8 <= compute_recall() < 1


def test_milvus_token_is_read_only_from_environment(milvus, monkeypatch, cli):
    connect, tokens = milvus_store.MilvusClient.__init__, []

    def record_call(client, uri, token, **options):
        tokens.append(token)
        connect(client, uri, token=token, **options)

    monkeypatch.setattr(milvus_store.MilvusClient, "__init__", record_call)
    monkeypatch.setenv("MILVUS_TOKEN", "ann:secret")
    Gallery.open(milvus.allocate_address(), 2)
    assert tokens == ["ann:secret"]
    refusal = cli("info", milvus.allocate_address().replace("//", "//ann:secret@")).err
    assert "MILVUS_TOKEN" in refusal
    assert "secret" not in refusal


@pytest.mark.parametrize(
    ("host", "variables", "is_secure"),
    [
        ("milvus.test", {"MILVUS_TOKEN": "secret"}, True),
        ("milvus.test", {"MILVUS_TOKEN": "secret", "MILVUS_TLS": "off"}, False),
        ("milvus.test", {}, True),
        ("192.0.2.7", {}, True),
        ("localhost", {}, False),
        ("[::1]", {}, False),
        ("127.0.0.1", {"MILVUS_TOKEN": "secret"}, False),
    ],
)
def test_connection_options_use_tls_for_remote_host(monkeypatch, host, variables, is_secure):
    monkeypatch.setattr(milvus_store.os, "environ", variables)
    assert milvus_store.get_connection_options(host, "19530")["uri"].startswith("https") == is_secure


def test_check_server_version_refuses_old_server():
    milvus_store.check_server_version("v2.3.5-lite", "address")
    with pytest.raises(CMAEError, match=r"2\.3 or later"):
        milvus_store.check_server_version("v2.2.16", "address")
