import itertools
import socket
import subprocess
import sys
import time

import pytest


class Milvus:
    """A real `milvus-lite server` on loopback."""

    def __init__(self, directory):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = free.getsockname()[1]
        self.directory, self.numbers = directory, itertools.count()

    def start(self):
        options = ["--data-dir", self.directory, "--host", "127.0.0.1", "--port", str(self.port)]
        self.process = subprocess.Popen([sys.executable, "-m", "milvus_lite", "server", *options])
        while True:
            assert self.process.poll() is None
            try:
                return socket.create_connection(("127.0.0.1", self.port)).close()
            except ConnectionRefusedError:
                time.sleep(0.05)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def allocate_address(self):
        return f"milvus://127.0.0.1:{self.port}/people_{next(self.numbers)}"


@pytest.fixture(scope="session")
def milvus(tmp_path_factory):
    server = Milvus(tmp_path_factory.mktemp("milvus"))
    server.start()
    yield server
    server.kill()


@pytest.fixture(params=["file", "milvus"])
def location(request, tmp_path):
    """Where no gallery is yet, in each kind of store."""
    if request.param == "milvus":
        return request.getfixturevalue("milvus").allocate_address()
    return str(tmp_path / "people.gallery")
