import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest


@contextmanager
def start_server(gallery, token="", options=()):
    command = [sys.executable, "-m", "cmae_reid", "serve", gallery, "--port", "0", *options]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"CMAE_REID_TOKEN": token},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits SIG_IGN.
    ) as run:
        try:
            page_url, url, generated = re.search(
                r"(http://127.0.0.1:\d+)/(?:\?token=(\S+))?", run.stdout.readline()
            ).group(0, 1, 2)
            headers = {"authorization": f"Bearer {generated}"} if generated else {}
            with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as client:
                yield SimpleNamespace(client=client, url=url, page_url=page_url, gallery=gallery, process=run)
        finally:
            run.kill()


@pytest.fixture(scope="session")
def run_server():
    return start_server
