"""A user's script with faults in its data or its training: each is mended, or stops the run with nothing lost."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchreid
from PIL import Image

from cmae_reid import CMAEError
from cmae_reid_torchreid import CMAEStage
from cmae_reid_torchreid.loaders import create_sample

pytestmark = pytest.mark.slow


def get_only_value(results):
    (found,) = results.values()
    return found


@pytest.mark.parametrize("pid", [lambda person: person + 1, lambda person: 7 * person, "p{}".format, float])
def test_engine_trains_with_any_person_ids(small_engine, feature_dataset, tmp_path, pid):
    tested = feature_dataset(range(16, 30), pid=pid)
    engine = CMAEStage(enabled=False).attach(small_engine(feature_dataset(range(16), pid=pid), tested, tested))
    engine.run(str(tmp_path), 1)
    seen = {(Path(item["impath"]).stem.split("-")[0], item["pid"]) for item in engine.train_loader.dataset}
    assert sorted(label for _, label in seen) == list(range(16))
    assert torch.load(tmp_path / "model" / "model.pth.tar-1")["epoch"] == 1


def test_engine_refuses_colliding_ids_of_joined_sources(small_engine, feature_dataset):
    engines = (
        small_engine(feature_dataset(range(8), pid=lambda person: person + 1)),
        small_engine(feature_dataset(range(8))),
    )
    data = torchreid.data.ImageDataManager(".", [engine.datamanager.sources[0] for engine in engines], workers=0)
    with pytest.raises(CMAEError, match="two people one id"):
        CMAEStage().attach(torchreid.engine.ImageSoftmaxEngine(data, engines[0].model, None))


def test_engine_downscales_huge_image(crop, tmp_path):
    assert create_sample(crop(tmp_path / "huge.jpg", 0, 0, (1400, 2800))).read().shape == (1400, 700, 3)


def test_engine_distinguishes_two_digit_cameras(write_market, build_engine, tmp_path):
    scores = []
    for name, cameras in (("one", (1, 2)), ("two", (11, 12))):
        write_market(tmp_path / name / "market1501" / "Market-1501-v15.09.15", cameras=cameras)
        engine = CMAEStage(enabled=False).attach(build_engine(tmp_path / name, "market1501"))
        scores.append(get_only_value(engine.run(str(tmp_path), test_only=True))["none"].mean_ap)
    assert scores[0] == pytest.approx(scores[1])


def test_engine_applies_orientation_in_every_split(small_engine, feature_dataset, tmp_path):
    def write_rotated(rows):
        exif = Image.Exif()
        exif[274] = 6
        for path, *_ in rows:
            Image.open(path).transpose(Image.Transpose.ROTATE_90).save(tmp_path / Path(path).name, exif=exif)
        return [(tmp_path / Path(path).name, *labels) for path, *labels in rows]

    parts = feature_dataset(range(16)), feature_dataset(range(16, 30), [1]), feature_dataset(range(16, 30), [0])
    found = []
    for rows in (parts, map(write_rotated, parts)):
        scores = get_only_value(CMAEStage(scale=2).attach(small_engine(*rows)).run(str(tmp_path), 1))
        found.append([scores[method].mean_ap for method in ("none", "cmae")])
    assert found[0] == found[1]


def test_engine_uses_labels_with_one_training_camera(small_engine, feature_dataset, tmp_path):
    one_camera = feature_dataset(range(16), camid=lambda camera: 0)
    unlabelled = [(path, row, 0) for row, (path, *_) in enumerate(one_camera)]
    similarities = []
    for train in (one_camera, unlabelled):
        stage = CMAEStage(match=0.3)
        stage.attach(small_engine(train)).run(str(tmp_path), test_only=True)
        codes = np.asarray(get_only_value(stage.models).encode_probe(np.random.default_rng(0).random((8, 64))))
        similarities.append(codes @ codes.T)
    assert abs(similarities[0] - similarities[1]).max() > 0.01


def test_engine_validates_stage_before_first_step(small_engine, feature_dataset, tmp_path):
    all_people = feature_dataset(range(16))
    stock = small_engine(all_people, all_people, all_people)
    with pytest.raises(CMAEError, match="also a test person"):
        CMAEStage().attach(stock).run(str(tmp_path / "log"), 3)
    assert not stock.optimizer.state
    assert not (tmp_path / "log").exists()


def test_engine_saves_weights_before_failing_evaluation(small_engine, tmp_path):
    class Failing(torchreid.engine.ImageSoftmaxEngine):
        def extract_features(self, images):
            if self.optimizer.state:
                raise MemoryError
            return self.model(images)

    stock = small_engine(kind=Failing)
    with pytest.raises(MemoryError):
        CMAEStage(enabled=False).attach(stock).run(str(tmp_path), 2)
    saved = torch.load(tmp_path / "model" / "model.pth.tar-2")["state_dict"]
    assert torch.equal(saved["classifier.weight"], stock.model.classifier.weight)


def test_engine_stops_on_nan_loss(small_engine, tmp_path):
    engine = CMAEStage(enabled=False).attach(small_engine(lr=1e30))
    with pytest.raises(CMAEError, match=r"epoch 1, because loss is (nan|inf)"):
        engine.run(str(tmp_path), 1000)
    assert not (tmp_path / "model").exists()


def test_engine_refuses_model_that_mismatches_loss(small_engine, tmp_path):
    with pytest.raises(CMAEError, match="first training batch failed"):
        CMAEStage(enabled=False).attach(small_engine(kind=torchreid.engine.ImageTripletEngine)).run(str(tmp_path), 1)


def test_train_does_not_import_faiss(synthetic_root, osnet, tmp_path):
    pairs = f"data.height 64 data.width 32 data.workers 0 test.rerank True test.visrank True data.save_dir {tmp_path}"
    arguments = [
        "--config-file",
        "torchreid/adapt_viper_x8",
        "--root",
        str(synthetic_root),
        "model.load_weights",
        str(osnet),
    ]
    script = (
        "import sys; from cmae_reid_torchreid.train import train; train(sys.argv[1:]); sys.exit('faiss' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, *arguments, *pairs.split()], check=True, capture_output=True)
    assert (tmp_path / "viper_x8" / "model.cmae").exists()
