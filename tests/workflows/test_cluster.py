import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from distributed import Client

import cmae_reid
from cmae_reid import CMAEError, Gallery, Matcher
from cmae_reid.dask_cluster import open_cluster_pool
from cmae_reid.workflows.fit import fit
from cmae_reid.workflows.index import index

pytestmark = pytest.mark.slow

DASK = [sys.executable, "-m", "dask"]
WORKER = ["worker", "--nthreads", "1", "--no-nanny"]
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def start(tmp_path):
    """Start a real scheduler or worker process. Modules in the directory `first` hide the installed ones."""
    processes = []

    def start_process(*command, first=None):
        path = os.pathsep.join(filter(None, [first and str(first), os.environ.get("PYTHONPATH")]))
        arguments = [*DASK, *command, *LOOPBACK, "--scheduler-file", tmp_path / "scheduler.json"]
        processes.append(subprocess.Popen(arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def no_package(tmp_path):
    (directory := tmp_path / "bare").mkdir()
    (directory / "cmae_reid.py").write_text("raise ModuleNotFoundError('No module named cmae_reid')")
    return directory


@pytest.fixture
def address(start, no_package, tmp_path):
    """Of a scheduler that lacks our package."""
    file = tmp_path / "scheduler.json"
    start("scheduler", "--port", "0", first=no_package)
    for _ in range(600):
        if not (file.exists() and file.stat().st_size):
            time.sleep(0.1)
    return json.loads(file.read_text())["address"]


def wait_for_workers(address, count):
    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(count, timeout=60)


@pytest.fixture
def cluster(start, address):
    workers = [start(*WORKER) for _ in range(2)]
    wait_for_workers(address, 2)
    return address, workers


def test_cluster_results_equal_local_when_worker_is_killed(cluster, image_directory, model_file, tmp_path, monkeypatch):
    address, workers = cluster
    probes = sorted(image_directory.glob("probes/*/1.png"))
    remote = fit(image_directory / "gallery", image_directory / "probes", scheduler=address).matcher
    codes, expected = (np.asarray(matcher.encode_probe(probes)) for matcher in (remote, Matcher.load(model_file)))
    np.testing.assert_allclose(codes @ codes.T, expected @ expected.T, atol=1e-3 * (expected**2).sum(axis=1).max())

    for copy in range(6):
        for person in (image_directory / "gallery").iterdir():
            shutil.copytree(person, tmp_path / "photos" / person.name / f"day{copy}")
    (tmp_path / "photos" / "p00" / "a.jpg").touch()  # It is reported with the first batch, while others are in flight.
    monkeypatch.setattr("cmae_reid.gallery.indexing.log.warning", lambda _: workers[0].kill())
    result = index(model_file, tmp_path / "photos", tmp_path / "remote", scheduler=address)
    assert workers[0].wait(5) < 0
    assert (result.added, len(result.failures)) == (288, 1)
    index(model_file, tmp_path / "photos", tmp_path / "local")
    there, local = (Gallery.load(tmp_path / name) for name in ("remote", "local"))
    assert [entry._replace(added=0) for entry in there.entries()] == [e._replace(added=0) for e in local.entries()]
    np.testing.assert_allclose(there.search(expected, 288).distances, local.search(expected, 288).distances, rtol=1e-4)


def test_cluster_failure_is_named_without_hanging(start, address, no_package, tmp_path, monkeypatch):
    other = shutil.copytree(Path(cmae_reid.__file__).parent, tmp_path / "other" / "cmae_reid")
    (other / "errors.py").write_text((other / "errors.py").read_text() + "# Another release.\n")
    monkeypatch.setattr("cmae_reid.dask_cluster.WORKER_TIMEOUT_SECONDS", 1)
    good = start(*WORKER)
    wait_for_workers(address, 1)
    with open_cluster_pool(address) as (pool, _):
        assert pool.submit(sum, [1, 2]).result() == 3
        good.kill()
        good.wait()
        with pytest.raises(CMAEError, match=r"Every Dask worker .* has gone"):
            pool.submit(sum, [1, 2]).result()
        late = start(*WORKER, first=no_package)
        wait_for_workers(address, 1)
        with pytest.raises(CMAEError, match="lacks cmae_reid"):
            pool.submit(sum, [1, 2]).result()
    with pytest.raises(CMAEError, match="lacks cmae_reid"), open_cluster_pool(address):
        pass
    late.kill()
    late.wait()
    start(*WORKER, first=other.parent)
    wait_for_workers(address, 1)
    with pytest.raises(CMAEError, match=r"has cmae_reid .*, but this machine has"), open_cluster_pool(address):
        pass


def test_cluster_names_wrong_address(assert_refused, model_file, image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("cmae_reid.dask_cluster.CONNECT_TIMEOUT_SECONDS", 0.5)
    with socket.socket() as actual:
        actual.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{actual.getsockname()[1]}"
        assert_refused(
            address,
            "index",
            model_file,
            image_directory / "gallery",
            "--out",
            tmp_path / "gallery",
            "--scheduler",
            address,
        )
