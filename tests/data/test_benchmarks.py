import numpy as np
import pytest
from PIL import Image

from cmae_reid import CMAEError
from cmae_reid.data.degrade import MLR, Degradation
from cmae_reid.data.images import read_image
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.datasets import faces
from cmae_reid.datasets.public import list_kinface_files, list_viper_files, load_caviar, load_market1501, load_viper
from cmae_reid.datasets.trials import split_in_half, split_into_folds


def test_splits_are_seeded_and_disjoint():
    split = split_in_half(632, 0, 0)
    assert (len(split.train), sorted([*split.train, *split.test])) == (316, list(range(632)))
    assert np.array_equal(split.test, split_in_half(632, 0, 0).test)
    assert len({tuple(split_in_half(632, seed, trial).test) for seed in range(3) for trial in range(3)}) == 9
    folds = [split_into_folds(200, 0, trial) for trial in range(5)]
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(200))
    assert all(len(fold.train) == 160 and not set(fold.train) & set(fold.test) for fold in folds)


def test_load_viper_accepts_any_ancestor_directory(root):
    files = list_viper_files(root)
    assert files == list_viper_files(root / "viper") == list_viper_files(root / "viper" / "VIPeR")
    assert [a.name[:3] for a in files[0]] == [b.name[:3] for b in files[1]]
    assert len(files[0]) == 632


def test_mlr_mixes_scales_without_sharp_probes(root):
    probes = load_viper(root, MLR).get_trial(0).probes
    scales = [
        [scale for scale in MLR if np.array_equal(probe.read(), Degradation(scale).shrink(read_image(probe.key)))]
        for probe in probes[:30]
    ]
    assert {tuple(found) for found in scales} == {(2,), (3,), (4,)}


@pytest.fixture(scope="module")
def align(yunet):
    return faces.FaceAligner(yunet)


@pytest.mark.slow
def test_face_alignment_is_invariant_to_photo_variants(root, align, tmp_path):
    first, second = (Image.open(path).convert("RGB") for path in list_kinface_files(root)[2][1:3])
    eyes = [np.ptp(align.detect_landmarks(np.asarray(image))[:2, 0]) for image in (first, second)]
    second = second.resize([round(length * 0.6 * eyes[0] / eyes[1]) for length in second.size])
    distractors = Image.new("RGB", (second.width + first.width, max(first.height, second.height)))
    distractors.paste(second)
    distractors.paste(first, (second.width, 0))
    exif = Image.Exif()
    exif[0x0112] = 6
    first.save(tmp_path / "plain.png")
    first.convert("L").save(tmp_path / "grey.JPG")
    first.rotate(90, expand=True).save(tmp_path / "turned.jpg", exif=exif)
    first.resize((5000, 5000 * first.height // first.width)).save(tmp_path / "large.jpg")
    distractors.save(tmp_path / "crowd.jpg")
    expected = align(tmp_path / "plain.png").mean(axis=2).ravel()
    for name in ("grey.JPG", "turned.jpg", "large.jpg", "crowd.jpg"):
        assert np.corrcoef(align(tmp_path / name).mean(axis=2).ravel(), expected)[0, 1] > 0.85, name


def test_face_alignment_maps_landmarks_to_template(root, align):
    padded = (
        np.pad(align(path), ((64, 64), (64, 64), (0, 0)), mode="edge") for path in list_kinface_files(root)[0][::25]
    )
    assert np.mean([abs(align.detect_landmarks(face) - 64 - faces.LANDMARKS) for face in padded]) < 4


def test_face_alignment_names_photo_without_face(align, tmp_path):
    Image.new("RGB", (300, 200), "grey").save(tmp_path / "wall.jpg")
    with pytest.raises(CMAEError, match=r"No face.*wall\.jpg"):
        align(tmp_path / "wall.jpg")


def test_face_detector_download_is_verified_by_hash(yunet, tmp_path, monkeypatch):
    served = tmp_path / "served.onnx"
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name, revision: served)
    served.write_bytes(yunet.read_bytes())
    assert faces.FaceAligner().detect_landmarks(np.zeros((99, 99, 3), np.uint8)) is None
    served.write_bytes(yunet.read_bytes() + b"!")
    with pytest.raises(CMAEError, match="hash"):
        faces.FaceAligner()


def test_caviar_has_ten_disjoint_single_shot_galleries(root):
    trial = load_caviar(root).get_trial(0)
    domains = trial.train_gallery, trial.train_probes, trial.gallery, trial.probes
    assert [(len(domain), len({sample.pid for sample in domain})) for domain in domains] == [(250, 25)] * 4
    assert not {sample.pid for sample in trial.train_probes} & {sample.pid for sample in trial.probes}
    assert [len({trial.gallery[row].pid for row in rows}) for rows in trial.galleries] == [25] * 10
    assert len({tuple(rows) for rows in trial.galleries}) == 10
    assert np.median([len(s.read()) for s in trial.gallery]) > 1.5 * np.median([len(s.read()) for s in trial.probes])


def test_label_masking_affects_only_training_people(root):
    trial = load_caviar(root).get_trial(0)
    tracks, empty_result = trial.mask_labels("tracks"), trial.mask_labels("none")
    assert {s.pid for t in (tracks, empty_result) for s in (*t.train_gallery, *t.train_probes)} == {None}
    assert [len({sample.track for sample in t.train_probes} - {None}) for t in (tracks, empty_result)] == [25, 0]
    assert empty_result.probes == trial.probes


def test_market1501_drops_junk_keeps_distractors_and_shrinks_queries(tmp_path):
    names = {"bounding_box_train": ["0002"], "query": ["0001"], "bounding_box_test": ["-1", "0000", "0001"]}
    for directory, people in names.items():
        (tmp_path / directory).mkdir()
        for person in people:
            Image.fromarray(draw_pedestrian(0, 0)).save(tmp_path / directory / f"{person}_c3s1_000001_00.jpg")
    trial = load_market1501(tmp_path, [8]).get_trial(0)
    assert [(sample.pid, sample.camid) for sample in trial.gallery] == [(None, "3"), ("0001", "3")]
    assert [domain[0].read().shape[0] for domain in (trial.train_gallery, trial.train_probes, trial.probes)] == [
        128,
        16,
        16,
    ]
