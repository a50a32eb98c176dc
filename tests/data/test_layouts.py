"""Who is in an image, by its directories and its name."""

import shutil

import cv2
import pytest
from PIL import Image

from cmae_reid import CMAEError
from cmae_reid.data.images import read_image
from cmae_reid.data.samples import group_by_track
from cmae_reid.data.sources import read_gallery_and_probes, read_source


@pytest.fixture
def tree(tmp_path):
    def create_files(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        return tmp_path

    return create_files


def read_labels(source):
    return [(sample.pid, sample.camid, sample.track) for sample in source.samples]


def test_layout_reads_labels_from_names_and_directories(tree):
    expected = {
        "-1_c1s1_000401_03.jpg": (None, "1"),
        "0000_c2s1_000151_01.jpg": (None, "2"),
        "0005_c12_f0046985.jpg": ("0005", "12"),
        "20240101_120000.jpg": (None, None),
        "ann/day1/1.jpg": ("ann", None),
    }
    assert [(sample.pid, sample.camid) for sample in read_source(tree(*expected)).samples] == list(expected.values())


@pytest.mark.parametrize(
    ("name", "pid", "camid"),
    [
        ("ann/20240501_c1_0930.png", "ann", None),
        ("ann/240501_c1_0930.png", "ann", None),
        ("ann/1714555800_c1.png", "ann", None),
        ("20240501093000_c1_1.png", None, None),
        ("bounding_box_train/0002_c1s1_000451_03.jpg", "0002", "1"),
        ("Market/anything/0002_c1s1_000451_03.jpg", "0002", "1"),
        ("2/0002_c11_3.jpg", "0002", "11"),
        ("query/12_c2_3.jpg", "12", "2"),
        ("test/0000/0000_000_01_0303morning_0015_0.jpg", "0000", "1"),
        ("0013_021_14_0113afternoon_0910_1_ex.jpg", "0013", "14"),
        ("images_detected/3_001_2_06.png", "3_001", "2"),
        ("unknown/1.jpg", None, None),
        *[(f"{name}/1.jpg", name, None) for name in ("Cam", "Cami", "May", "Tracy", "0007", "p03", "Jan de Vries")],
    ],
)
def test_layout_is_inferred_when_unambiguous(tree, name, pid, camid):
    assert read_labels(read_source(tree(name))) == [(pid, camid, None)]


@pytest.mark.parametrize(
    "names",
    [
        ["cam1/ann/x.jpg", "cam2/ann/x.jpg"],
        ["north/ann/x.jpg", "south/bob/x.jpg"],
        ["site/ann/x.jpg", "site/bob/x.jpg"],
        ["site/2024-05-01/x.jpg", "site/2024-05-02/x.jpg"],
        ["2024/05/01/x.jpg", "2025/05/01/x.jpg"],
        ["ann/x.jpg", "old/bob/x.jpg"],
        ["gallery/x.jpg", "probes/x.jpg"],
        ["door/track_1/x.jpg", "yard/track_1/x.jpg"],
        pytest.param([f"everybody/{number}.jpg" for number in range(21)], id="one full directory"),
        ["ann/0930_c1_1.png"],
        ["train/0000/0000_000_01_0303morning_0015_0.jpg", "test/0000/0000_000_01_0303noon_0015_0.jpg"],
        *[["ann/x.jpg", f"{name}/x.jpg"] for name in ("2024-05-01", "20240501", "01.05.2024", "May 2024", "day2")],
        *[[f"{name}/x.jpg"] for name in ("cam_a", "Camera 2", "c3", "door-cam", "track_0007", "trk7", "crops")],
    ],
    ids=str,
)
def test_layout_error_names_option_when_ambiguous(tree, names):
    with pytest.raises(CMAEError, match="`layout"):
        read_source(directory := tree(*names))
    assert read_labels(read_source(directory, query=True)) == [(None, None, None)] * len(names)


@pytest.mark.parametrize(
    ("layout", "name", "expected"),
    [
        ("{camera}/{person}", "cam1/ann/x.jpg", ("ann", "cam1", None)),
        ("{person}/{camera}/", "ann/cam1/x.jpg", ("ann", "cam1", None)),
        ("{camera}/{track}", "cam1/7/x.jpg", (None, "cam1", "7")),
        ("{track}", "7/0002_c1s1_000451_03.jpg", (None, None, "7")),
        ("{}/{person}", "2024-05-01/ann/x.jpg", ("ann", None, None)),
        ("{person}/{}", "ann/x.jpg", ("ann", None, None)),
        ("{person}/{}", "ann/a/b/x.jpg", ("ann", None, None)),
        ("{person}", "ann/0930_c1_1.png", ("ann", None, None)),
        ("{}", "ann/0930_c1_1.png", ("0930", "1", None)),
        ("{}", "ann/x.png", (None, None, None)),
    ],
)
def test_layout_templates_give_labels(tree, layout, name, expected):
    assert read_labels(read_source(directory := tree(name), layout)) == [expected]
    if not layout.endswith("/{}"):
        assert read_labels(read_source(directory / name, layout)) == [expected]


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("{track}", "2 directory.* deep"),
        ("{}/{camera}/{track}", "2 directory.* deep"),
        ("{cam}/{person}", "has '{cam}'"),
        ("{track}/{track}", "twice"),
        ("", "has ''"),
    ],
)
def test_layout_mismatch_is_refused(tree, layout, message):
    with pytest.raises(CMAEError, match=message):
        read_source(tree("cam1/7/x.jpg"), layout)


@pytest.mark.parametrize("layout", ["{camera}/{track}", "{}/{track}", "{person}/{track}"])
def test_layout_separates_same_track_name_in_two_directories(tree, layout):
    source = read_source(tree("a/7/1.jpg", "a/7/2.jpg", "b/7/1.jpg"), layout)
    assert group_by_track(source.samples) == [[0, 1], [2]]


def test_layout_accepts_single_track_directory_for_search(tree):
    source = read_source(tree("cam1/7/1.jpg", "cam1/7/2.jpg") / "cam1" / "7", "{camera}/{track}", query=True)
    assert read_labels(source) == [(None, "cam1", "7")] * 2


@pytest.mark.parametrize("alias", ["aaa", "zed", "bob/again"])
def test_layout_labels_are_unchanged_by_symlink(tree, alias):
    directory = tree("in/ann/1.jpg", "in/bob/1.jpg", "elsewhere/42/1.jpg") / "in"
    (directory / alias).symlink_to(directory / "ann")
    (directory / "cy").symlink_to(directory.parent / "elsewhere" / "42")
    (directory / "up").symlink_to(directory.parent)
    (directory / "loop").symlink_to(directory / "loop")
    assert [sample.pid for sample in read_source(directory).samples] == ["ann", "bob", "cy"]
    assert read_labels(read_source(directory / "cy" / "1.jpg", "{person}")) == [("cy", None, None)]


@pytest.mark.parametrize("layout", [None, "{person}/{}"])
@pytest.mark.parametrize("part", ["ann", "ann/day1", "ann/day1/1.jpg", "cy", "cy/1.jpg", "bob/../ann"])
def test_layout_of_subdirectory_equals_whole(tree, part, layout):
    directory = tree("in/ann/day1/1.jpg", "in/bob/1.jpg", "elsewhere/42/1.jpg") / "in"
    (directory / "cy").symlink_to(directory.parent / "elsewhere" / "42")
    (sample,) = read_source(directory / part, layout, root=directory).samples
    assert sample in read_source(directory, layout).samples


def test_layout_does_not_pair_tracks_across_domains(image_directory):
    for domain in read_gallery_and_probes(image_directory / "gallery", image_directory / "probes", None, "{track}"):
        assert {sample.pid for sample in domain.samples} == {None}
        assert len(group_by_track(domain.samples)) == 24


def test_layout_warns_of_numbered_person_directories(tree, caplog):
    directory = tree("a/1/x.jpg", "b/1/x.jpg")
    assert read_labels(read_gallery_and_probes(directory / "a", directory / "b", None)[1]) == [("1", None, None)]
    assert "`layout='{track}'`" in caplog.text


def test_layout_accepts_one_flat_domain(tree):
    directory = tree("a/x.jpg", "b/7/x.jpg")
    gallery, probes = read_gallery_and_probes(directory / "a", directory / "b", None, "{track}")
    assert read_labels(gallery) + read_labels(probes) == [(None, None, None), (None, None, "7")]


def test_validation_refuses_swapped_domains_but_not_enlarged_probes(image_directory, tmp_path, caplog):
    with pytest.raises(CMAEError, match="swapped"):
        read_gallery_and_probes(image_directory / "probes", image_directory / "gallery", None)
    assert (
        len(read_gallery_and_probes(image_directory / "probes", image_directory / "gallery", None, any_sizes=True)[0])
        == 48
    )
    assert "swapped" in caplog.text
    caplog.clear()
    enlarged = shutil.copytree(image_directory / "probes", tmp_path / "enlarged")
    for path in enlarged.rglob("*.png"):
        Image.fromarray(cv2.resize(read_image(path), (128, 256), interpolation=cv2.INTER_CUBIC)).save(path)
    read_gallery_and_probes(image_directory / "gallery", enlarged, None)
    assert not caplog.text
    read_gallery_and_probes(enlarged, image_directory / "gallery", None)
    assert "swapped" in caplog.text


def test_layout_distinguishes_caviar_cameras(root, tmp_path, caplog):
    for path in sorted((root / "caviar" / "CAVIARa").glob("*.png")):
        if path.with_stem(path.stem[:4] + "020").exists():
            (directory := tmp_path / ("near" if int(path.stem[4:]) <= 10 else "far")).mkdir(exist_ok=True)
            (directory / path.name).symlink_to(path)
    read_gallery_and_probes(tmp_path / "near", tmp_path / "far", None)
    assert not caplog.text
    with pytest.raises(CMAEError, match="swapped"):
        read_gallery_and_probes(tmp_path / "far", tmp_path / "near", None)


def test_validation_refuses_image_in_both_domains(tree):
    directory = tree("a/ann/x.jpg", "a/small/ann/x.jpg", "b/bob/x.jpg")
    for gallery, probes in (("a", "a/small"), ("a/small", "a"), ("a", "a")):
        with pytest.raises(CMAEError, match="is inside"):
            read_gallery_and_probes(directory / gallery, directory / probes, None)
    (directory / "b" / "ann").symlink_to(directory / "a" / "small" / "ann")
    with pytest.raises(CMAEError, match="both in the gallery and a probe"):
        read_gallery_and_probes(directory / "a" / "small", directory / "b", None)


def test_validation_warns_of_disjoint_names(tree, caplog):
    directory = tree("a/p7/x.jpg", "b/person7/x.jpg")
    read_gallery_and_probes(directory / "a", directory / "b", None)
    assert "Nobody is in both domains" in caplog.text
