"""The output formats of Ultralytics, supervision and BoxMOT."""

import pytest

from cmae_reid import CMAEError
from cmae_reid.video.box_selection import split_reused_ids
from cmae_reid.video.boxes import BoxOptions, read_boxes

FRAME_SIZE, CORNERS = (96, 64), [12, 16, 36, 48]
SUPERVISION_HEADER = "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id"
YOLO_BOX, YOLO_POLYGON = "0.25 0.5 0.25 0.5", "0.125 0.25 0.375 0.25 0.375 0.75 0.125 0.75"


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, **options):
        (tmp_path / "boxes.txt").write_text(text)
        return read_boxes(tmp_path / "boxes.txt", FRAME_SIZE, BoxOptions(**options))

    return write_and_read


@pytest.mark.parametrize(("stride_offset", "expected_frames"), [(0, [1, 11]), (4, [5, 15])])
def test_read_boxes_applies_stride_to_ultralytics_labels(tmp_path, stride_offset, expected_frames):
    for number in (1, 3):
        (tmp_path / f"door_{number}.txt").write_text(f"0 {YOLO_BOX} 7\n")
    options = BoxOptions(stride=5, stride_offset=stride_offset)
    assert read_boxes(tmp_path, FRAME_SIZE, options).frames.tolist() == expected_frames


@pytest.mark.parametrize("confidence", ["", " 0.5"])
@pytest.mark.parametrize(
    "geometries",
    [
        [YOLO_BOX + " 0.3 0.4 1" * 17] * 3,
        [YOLO_BOX + " 0.3 1" * 17] * 3,
        [YOLO_POLYGON] * 3,
        [YOLO_POLYGON + " 0.2 0.5" * count for count in (30, 2, 9)],
    ],
    ids=["pose", "pose without visibility", "obb", "segmentation"],
)
def test_read_boxes_reads_labels_of_each_ultralytics_task(tmp_path, geometries, confidence):
    for number, (geometry, track) in enumerate(zip(geometries, (" 7", "", " 1"), strict=True), 1):
        (tmp_path / f"door_{number}.txt").write_text(f"0 {geometry}{confidence}{track}\n")
    boxes = read_boxes(tmp_path, FRAME_SIZE)
    assert (boxes.frames.tolist(), boxes.tracks.tolist(), boxes.corners.tolist()) == ([1, 3], [7, 1], [CORNERS] * 2)
    assert boxes.confidences.tolist() == [float(confidence or 1)] * 2


@pytest.mark.parametrize(
    "text",
    [
        f"{SUPERVISION_HEADER},frame_index\n12.0,16.0,36.0,48.0,0,0.9,7,2\n1,1,9,9,0,0.9,,2\n1,1,9,9,2,0.9,8,2\n",
        f"{SUPERVISION_HEADER},class_name,frame\n12,16,36,48,1,0.9,7,person,2\n1,1,9,30,0,0.9,8,forklift,2\n",
        f"{SUPERVISION_HEADER},frame,zone\n12,16,36,48,0,0.9,7,2,door; north\n",
        "frame,id,x1,y1,x2,y2,conf\n3,7,12,16,36,48,0.9\n",
        "class;Track ID;score;cx;cy;w;h;Frame\nPerson;7;0,9;24;32;24;32;3\ncar;8;0,9;24;32;24;32;3\n",
    ],
)
def test_read_boxes_finds_columns_by_name(read_text, text):
    boxes = read_text(text)
    assert (boxes.frames.tolist(), boxes.tracks.tolist(), boxes.corners.tolist()) == ([3], [7], [CORNERS])
    assert boxes.confidences.tolist() == [0.9]


def test_read_boxes_names_missing_frame_column(read_text):
    with pytest.raises(CMAEError, match="no column is named frame"):
        read_text(f"{SUPERVISION_HEADER}\n12,16,36,48,0,0.9,7\n")


def test_read_boxes_refuses_spreadsheet_error_in_first_cell(read_text):
    with pytest.raises(CMAEError, match="line 3: expected the numbers"):
        read_text("# A comment\n1,7,10,20,12,30\n#VALUE!,7,10,20,12,30\n")


def test_read_boxes_keeps_64_bit_ids_distinct(read_text):
    ids = [2**53, 2**53 + 1, 2**63 + 5, -(2**62), 2**64 - 1, -1]
    _, names = split_reused_ids(read_text("".join(f"1,{track},10,20,12,30\n" for track in ids)), 10)
    assert names == [str(track) for track in (2**53, 2**53 + 1, 2**63 + 5, 3 * 2**62)]
    with pytest.raises(CMAEError, match="lost digits"):
        read_text("1,9.22337E+18,10,20,12,30\n")


@pytest.mark.parametrize(
    "text",
    [
        "1,1,10,20,30,20,0.8,1,0\n",
        "1,1,10,20,12,30,0.8,7,0\n",
        "1,1,10,20,12,30,0.8,1,0\n1,2,40,20,30,20,0.8,7,1\n",
        "1,1,10.5,20.25,12.5,30.0,0.8,1,-1\n",
        "1,1,10,20,30,20,1,7,0.8\n",
    ],
)
def test_read_boxes_refuses_clip_of_vehicles(read_text, text):
    with pytest.raises(CMAEError, match=r"no visible person.*`person_classes`"):
        read_text(text)
    assert 1 in read_text(text, person_classes=[1, 7]).tracks


def test_read_boxes_accepts_upright_boxes_of_one_based_class(read_text):
    assert read_text("1,1,10,20,12,30,0.8,1,0\n1,2,40,20,30,20,0.8,3,1\n").tracks.tolist() == [1]
