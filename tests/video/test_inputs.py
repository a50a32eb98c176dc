from datetime import UTC, datetime

import pandas
import pytest

from cmae_reid import InputError
from cmae_reid.workflows.video_site import collect_samples, find_sources, read_sources

START = datetime(2024, 5, 1, 9, 30, tzinfo=UTC)


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_cameras(source, layout=None):
    return [video.camid for video in find_sources(source, layout).videos]


def test_directory_of_videos_names_cameras(tmp_path):
    create_files(tmp_path, "a/video.avi", "b/video.avi", "c/Door.MP4", "c/Door.jpg", "c/._Door.MP4")
    create_files(tmp_path, "out/tracks/videos.json", "out/videos/Door.mp4")
    assert list_cameras(tmp_path) == ["a", "b", "Door"]
    assert list_cameras(tmp_path, "{camera}") == ["a", "b", "c"]


def test_crops_beside_a_video_stay_crops(tmp_path):
    create_files(tmp_path, "door/7/1.png", "door/7/2.png", "door.mp4")
    (tmp_path / "manifest.csv").write_text("video,path,camid\ndoor.mp4,door/7/1.png,door\n")
    assert not list_cameras([tmp_path, tmp_path / "manifest.csv"])


@pytest.mark.parametrize(
    "text",
    [
        "video,camera,start,boxes\na.mp4,door,2024-05-01T09:30:00Z,a.txt\nb.mp4,,,\n",
        '\ufeffCameras\r\nStart; Camera ;Boxes;Path\r\n\r\n2024-05-01 09:30Z;"door";a.txt;a.mp4\r\n;;;b.mp4',
    ],
)
def test_table_of_videos_is_read_from_a_file_or_a_data_frame(tmp_path, text):
    create_files(tmp_path, "a.mp4", "b.mp4", "a.txt")
    (tmp_path / "videos.csv").write_bytes(text.encode())
    first, second = videos = find_sources(tmp_path / "videos.csv").videos
    assert (first.camid, first.start_time, first.boxes) == ("door", START.timestamp(), tmp_path / "a.txt")
    assert (second.camid, second.start_time, second.boxes) == ("b", None, None)
    columns = {"video": [first.path, second.path], "camera": ["door", None], "start": [START, None]}
    assert find_sources(pandas.DataFrame(columns | {"boxes": [first.boxes, None]})).videos == videos


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("c.mp4,door,", "line 2: .*c.mp4 does not exist"),
        ("a.mp4,door,soon", "line 2: 'soon' is not a time"),
        ("a.mp4,door,\na.mp4,hall,", "is listed twice"),
        ("", "lists no videos"),
    ],
)
def test_bad_table_is_refused(tmp_path, rows, message):
    create_files(tmp_path, "a.mp4")
    (tmp_path / "videos.csv").write_text(f"video,camera,start\n{rows}\n")
    with pytest.raises(InputError, match=message):
        collect_samples(read_sources(find_sources(tmp_path / "videos.csv")), tmp_path / "out")


def test_several_sources_of_features_are_merged(tmp_path):
    tables = [{"features": [[index, 1.0]], "camid": [camid], "track": ["7"]} for index, camid in enumerate("ab")]
    site = collect_samples(read_sources(find_sources(tables)), tmp_path).site
    assert [sample.camid for sample in site.samples] == ["a", "b"] and site.features.tolist() == [[0, 1], [1, 1]]
    with pytest.raises(InputError, match="features of one width"):
        collect_samples(read_sources(find_sources([tables[0], tables[1] | {"features": [[1.0, 2, 3]]}])), tmp_path)
