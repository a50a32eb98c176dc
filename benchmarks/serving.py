"""`serve` and Milvus, with one client and with many: python benchmarks/serving.py [PART...]

`milvus` needs a server, whose HOST:PORT is in CMAE_REID_MILVUS.
"""

import http.client
import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import httpx
import numpy as np
from common import COMMAND, ROOT, SCRATCH, main, measure_seconds, print_header, print_row
from PIL import Image

from cmae_reid import Gallery
from cmae_reid.data.images import find_images
from cmae_reid.estimator.encoders import attach_model_id
from cmae_reid.workflows.fit import fit
from cmae_reid.workflows.index import index

PEOPLE, CLIENT_COUNT = 100, 16


def measure_throughput(job: Callable[..., object], items: Sequence[object], client_count: int) -> float:
    with ThreadPoolExecutor(client_count) as pool:
        return len(items) / measure_seconds(lambda: list(pool.map(job, items)), 1)


def measure_milliseconds(job: Callable[[Path], object], probe: Path) -> float:
    start = time.perf_counter()
    job(probe)
    return 1000 * (time.perf_counter() - start)


def warm() -> None:
    """The default model on VIPeR. The gallery is small, so that HTTP's share is as large as it gets."""
    for domain, camera in (("gallery", "cam_a"), ("probes", "cam_b")):
        for path in find_images(ROOT / "viper" / "VIPeR" / camera)[:PEOPLE]:
            (target := SCRATCH / domain / f"p{path.name[:3]}" / "0.png").parent.mkdir(parents=True)
            Image.open(path).reduce(4 if domain == "probes" else 1).save(target)
    matcher = fit(SCRATCH / "gallery", SCRATCH / "probes").matcher
    matcher.save(SCRATCH / "model")
    index(SCRATCH / "model", SCRATCH / "gallery", SCRATCH / "index")
    gallery = Gallery.load(SCRATCH / "index")
    with subprocess.Popen([*COMMAND, "serve", SCRATCH / "index", "--port", "0"], stdout=subprocess.PIPE) as server:
        try:
            port, token = re.search(r":(\d+)/\?token=(\S+)", server.stdout.readline().decode()).groups()
            get_connection = cache(lambda thread: http.client.HTTPConnection("127.0.0.1", int(port)))

            def search_in_python(probe: Path) -> None:
                gallery.search(matcher.encode_probe(probe))

            def search_over_http(probe: Path) -> None:
                connection = get_connection(threading.current_thread())
                request = httpx.Request("POST", f"http://127.0.0.1:{port}", files={"images": probe.read_bytes()})
                connection.request(
                    "POST", "/search", request.read(), {**request.headers, "authorization": f"Bearer {token}"}
                )
                assert b'"matches"' in connection.getresponse().read()

            probes = find_images(SCRATCH / "probes") * 2
            timings = [
                [measure_milliseconds(job, probe) for job in (search_in_python, search_over_http)] for probe in probes
            ]
            rounds = [
                [measure_throughput(search_over_http, probes, count) for count in (1, CLIENT_COUNT)] for _ in range(5)
            ]
        finally:
            server.kill()
    python, request = np.median(timings, axis=0)
    print_header("Median of 200, in turn", "In Python", "A request", "Ratio")
    print_row(f"One probe, {PEOPLE} entries", f"{python:.1f} ms", f"{request:.1f} ms", f"{request / python:.2f}×")
    one, many = np.median(rounds, axis=0)
    print_header("Requests a second, median of 5", "One client", f"{CLIENT_COUNT} clients", "Ratio")
    print_row("`serve`", one, many, f"{many / one:.2f}×")


def milvus() -> None:
    """Concurrent searches of one probe each. Both clients get the collection's consistency, which is Strong."""
    from pymilvus import MilvusClient

    address, name, rng = os.environ["CMAE_REID_MILVUS"], f"benchmark_{os.getpid()}", np.random.default_rng(0)
    codes = rng.standard_normal((10_000, 128), np.float32)
    client, options = MilvusClient(f"http://{address}"), {"metric_type": "L2", "params": {"nprobe": 1024}}
    try:
        with Gallery.open(f"milvus://{address}/{name}", 128) as gallery:
            gallery.add(attach_model_id(codes, "benchmark"), map(str, range(len(codes))))
            jobs = (
                gallery.search,
                lambda code: client.search(name, [code], output_fields=["entry"], search_params=options),
            )
            own, plain = (max(measure_throughput(job, codes[:240], CLIENT_COUNT) for _ in range(2)) for job in jobs)
    finally:
        for collection in (name, f"{name}__about"):
            client.drop_collection(collection)
    print_header("Searches a second", "`Gallery.search`", "pymilvus", "Times as slow")
    print_row(f"{CLIENT_COUNT} threads", own, plain, f"{plain / own:.2f}×")


if __name__ == "__main__":
    main(warm, milvus)
