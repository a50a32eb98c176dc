import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torchreid

from cmae_reid import CMAEError
from cmae_reid.data.degrade import MLR, Degradation
from cmae_reid.data.images import read_image
from cmae_reid.datasets.public import load_caviar, load_viper
from cmae_reid_torchreid import register, register_low_resolution
from cmae_reid_torchreid.loaders import get_original_path
from cmae_reid_torchreid.training_samples import exclude_test_identities, select_training_samples

pytestmark = pytest.mark.slow

# A loader with workers leaves a SIGCHLD handler and a resource tracker in its process, so it gets a process of its own.
SPAWNED_LOADER_SCRIPT = """
import pathlib, pickle, numpy, torch
queries = pickle.loads(pathlib.Path("queries.pickle").read_bytes())
loader = torch.utils.data.DataLoader(queries, None, num_workers=1, multiprocessing_context="spawn")
numpy.savez("images.npz", *(item["img"].numpy() for item in loader))
"""


def build_dataset(name, root, **options):
    return torchreid.data.datasets.init_image_dataset(name, root=str(root), **options)


def get_scale(path):
    return round(len(read_image(Path(get_original_path(path)))) / len(read_image(Path(path))))


def test_viper_equals_splits_and_pixels_of_run(synthetic_root):
    register()
    before = sorted(synthetic_root.rglob("*"))
    queries, trial = (
        build_dataset("viper_mlr", synthetic_root, mode="query", split_id=3),
        load_viper(synthetic_root, MLR).get_trial(3),
    )
    for item, probe in zip(pickle.loads(pickle.dumps(queries)), trial.probes, strict=True):
        np.testing.assert_array_equal(item["img"], probe.read())
    assert sorted(synthetic_root.rglob("*")) == before


@pytest.mark.parametrize("sources", [["campus", "viper_x8"], ["viper_x8", "campus"]])
def test_dataset_stays_degraded_with_several_sources(synthetic_root, sources):
    summed = torchreid.data.ImageDataManager(str(synthetic_root), sources, workers=0).train_loader.dataset
    summed.transform = np.asarray
    small = [item for item in summed if item["dsetid"] == sources.index("viper_x8") and item["camid"] % 2]
    assert len(small) == 36
    for item in small:
        np.testing.assert_array_equal(
            item["img"], Degradation(8).shrink(read_image(Path(get_original_path(item["impath"]))))
        )


def test_dataset_variant_exists_for_any_dataset(synthetic_root):
    assert register_low_resolution("campus", 4) == register_low_resolution("campus", 4) == "campus_x4"
    queries = build_dataset("campus_x4", synthetic_root, mode="query")
    assert queries.gallery == build_dataset("campus", synthetic_root).gallery
    np.testing.assert_array_equal(queries[0]["img"], Degradation(4).shrink(read_image(Path(queries.gallery[0][0]))))
    assert {get_scale(row[0]) for row in build_dataset("campus_x4", synthetic_root).train} == {1, 4}


def test_market1501_mlr_downscales_queries(synthetic_root, tmp_path):
    for name in ("bounding_box_train", "query", "bounding_box_test"):
        (directory := tmp_path / "market1501" / "Market-1501-v15.09.15" / name).mkdir(parents=True)
        for position, path in enumerate(sorted(synthetic_root.rglob("*.bmp"))[:20]):
            (directory / f"{1 + position // 2:04}_c{1 + position % 2}s1_{position:06}_00.jpg").symlink_to(path)
    assert {get_scale(row[0]) for row in build_dataset("market1501_mlr", tmp_path).query} == {2, 3, 4}


def test_ub_kinface_keeps_young_parents_to_training(root, yunet):
    register(detector=str(yunet))
    faces = build_dataset("ub_kinface", root, mode="query")
    assert (len(faces.train), len(faces.query), len(faces.gallery), faces[0]["img"].size) == (480, 40, 40, (128, 128))
    families = [{Path(get_original_path(row[0])).stem for row in rows} for rows in (faces.train, faces.query)]
    assert not families[0] & families[1]


def test_caviar_equals_splits_of_run_without_scale(root):
    real, trial = build_dataset("caviar", root, split_id=2), load_caviar(root).get_trial(2)
    assert [row[0] for row in real.query] == [sample.key for sample in trial.probes]
    people = {(Path(path).name[:4], pid) for path, pid, *_ in real.query + real.gallery}
    assert len(people) == real.num_train_pids == 25
    domains = select_samples(real, None)
    assert domains.scales is None
    assert [sample.key for sample in domains.probes.samples] == [sample.key for sample in trial.train_probes]


def select_samples(dataset, scales):
    return select_training_samples(dataset, dataset, scales, (256, 128))


def test_dataset_keeps_domains_and_never_reads_sharp_probes(synthetic_root):
    domains = select_samples(build_dataset("viper_x8", synthetic_root), [8])
    assert [sample.pid for sample in domains.gallery.samples] == [sample.pid for sample in domains.probes.samples]
    assert len(domains.gallery) == 36
    assert all("cam_a" in sample.key for sample in domains.gallery.samples)
    assert {sample.read().shape for sample in domains.probes.samples} == {(16, 6, 3)}


def test_dataset_with_many_cameras_matches_across_cameras(synthetic_root):
    domains = select_samples(build_dataset("campus", synthetic_root), [4])
    for domain, height in ((domains.gallery.samples, 128), (domains.probes.samples, 32)):
        assert [(sample.pid, sample.camid) for sample in domain] == [(str(p), c) for c in "01" for p in range(12)]
        assert {len(sample.read()) for sample in domain} == {height}


def test_dataset_is_readable_in_spawned_workers(synthetic_root, tmp_path):
    queries = build_dataset("viper_mlr", synthetic_root, mode="query", transform=np.array)
    (tmp_path / "queries.pickle").write_bytes(pickle.dumps(queries))
    subprocess.run([sys.executable, "-c", SPAWNED_LOADER_SCRIPT], cwd=tmp_path, check=True)
    images = np.load(tmp_path / "images.npz").values()
    for index, image in enumerate(images):
        np.testing.assert_array_equal(image, queries[index]["img"])
    assert index == 35


@pytest.mark.parametrize("name", ["viper_x8", "campus"])
def test_combineall_does_not_leak(synthetic_root, name):
    combined = build_dataset(name, synthetic_root, combineall=True)
    assert len(combined.train) > len(build_dataset(name, synthetic_root).train)
    assert (
        exclude_test_identities(combined.train, [*combined.query, *combined.gallery])
        == build_dataset(name, synthetic_root).train
    )


def test_dataset_raises_on_corrupt_image(draw_viper, tmp_path):
    for path in (draw_viper(tmp_path) / "cam_a").iterdir():
        path.write_bytes(b"BM")
    with pytest.raises(CMAEError, match=r"_0\.bmp"):
        build_dataset("viper_x8", tmp_path)
