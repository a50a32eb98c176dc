from datetime import UTC, datetime

import numpy as np
import pytest

from cmae_reid import CMAEError
from cmae_reid.data.sources import read_gallery_and_probes, read_source
from cmae_reid.data.times import format_time, parse_time

CLEAN = "path,role,pid,camid\nin/a.jpg,gallery,7,1\nin/b é.jpg,probe,7,2\nin/c.jpg,probe,,2\n"


@pytest.fixture
def manifest(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.jpg", "b é.jpg", "c.jpg"):
        (tmp_path / "in" / name).touch()

    def read_text(text, encoding="utf-8"):
        (tmp_path / "list.csv").write_bytes(text.encode(encoding))
        return read_gallery_and_probes(None, None, tmp_path / "list.csv")

    return read_text


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("/", "\\"),
        "Enrolment, March,,\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("path,role,pid,camid", '"Path","ROLE",PID,Cam ID').replace("probe", "Query"),
        CLEAN.replace(",7,", ",7.0,").replace(",,", ",N/A,"),
        CLEAN.replace("\n", ",note\n"),
        CLEAN + CLEAN,
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace("pid,camid", "Person,Camera"),
        CLEAN.replace("\n", ',"two\nlines"\n').replace('"two\nlines"', "note", 1),
        CLEAN.replace("in/", "in/../in/./"),
    ],
)
def test_read_manifest_accepts_file_variants(manifest, tmp_path, text):
    gallery, probes = manifest(text)
    assert [(s.key, s.pid, s.camid) for s in gallery.samples] == [(str(tmp_path / "in" / "a.jpg"), "7", "1")]
    assert [(s.pid, s.camid) for s in probes.samples] == [("7", "2"), (None, "2")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (CLEAN.replace("role", "kind"), "no header"),
        (CLEAN.replace("camid", "pid"), "two columns named pid"),
        (CLEAN.replace("gallery", "galery"), "line 2: the role is 'galery'"),
        (CLEAN.replace("c.jpg", "d.jpg"), "line 4: there is no file"),
        (CLEAN.replace("7,1", "Lee, Ann,1"), "line 2: more values"),
        (CLEAN + "in/a.jpg,gallery,8,1", "line 5.*other labels"),
        (CLEAN.replace("gallery", "probe"), "no row with the role gallery"),
        (CLEAN.replace("7,1", '"7,1'), "line 2: a quote is not closed"),
        (CLEAN.replace("7,1", '7,"1').replace(",,2", ',,2"'), "line 2: a quote is not closed"),
        (CLEAN.replace("camid", "camid,note").replace("7,1", '7,1,"tall'), "line 2: a quote is not closed"),
        pytest.param(CLEAN.replace("7,1", '"7,1') + CLEAN * 2000, "line 2: a quote is not closed", id="long"),
        (CLEAN.replace(",,2\n", ',"8,2'), "line 4: a quote is not closed"),
        (CLEAN + "in/a.jpg,probe,7,1", "both in the gallery and a probe"),
        (CLEAN.replace("7,2", "007,2"), "'7' and '007' one person"),
        (CLEAN.replace("7,2", "7,02"), "'02' and '2' one camera"),
        (CLEAN.replace("camid", "track").replace(",,", ",8,"), "track '2' shows both '7' and '8'"),
        (CLEAN.replace("camid", "time").replace("7,1", "7,01/02/2024"), "line 2: '01/02/2024' is not a time"),
        ("path,role\n", "lists no images"),
    ],
)
def test_read_manifest_names_cause_of_ambiguity(manifest, text, message):
    with pytest.raises(CMAEError, match=message):
        manifest(text)


def test_read_manifest_refuses_other_encoding_with_remedy(manifest):
    with pytest.raises(CMAEError, match="CSV UTF-8"):
        manifest(CLEAN, "cp1252")


def test_read_manifest_gives_source(manifest, tmp_path):
    manifest(CLEAN)
    path = tmp_path / "list.csv"
    assert [len(read_source(path, role=role)) for role in (None, "gallery", "probe")] == [3, 1, 2]
    with pytest.raises(CMAEError, match="no row with the role train"):
        read_source(path, role="train")
    path.write_text("path,camid,track,time\nin/a.jpg,1,7.0,2024-05-01T09:30:00Z\nin/c.jpg,2,7,1714555812.5\n")
    rows = [(s.pid, s.camid, s.track, s.time) for s in read_source(path, role="gallery").samples]
    assert rows == [(None, "1", "7", 1714555800), (None, "2", "7", 1714555812.5)]


def test_read_manifest_reads_na_as_missing_or_name(manifest):
    _, probes = manifest(CLEAN.replace("7,2", "Na,2").replace(",,", ",NA,"))
    assert [sample.pid for sample in probes.samples] == ["Na", None]


@pytest.mark.parametrize(
    ("text", "moment"),
    [
        ("2024-05-01T09:30:00+02:00", datetime(2024, 5, 1, 7, 30, tzinfo=UTC)),
        ("2024-05-01 09:30:00.250Z", datetime(2024, 5, 1, 9, 30, 0, 250_000, tzinfo=UTC)),
        ("2024/5/1 9:30", datetime(2024, 5, 1, 9, 30)),
        ("20240501", datetime(2024, 5, 1)),
        ("1714555800", datetime(2024, 5, 1, 9, 30, tzinfo=UTC)),
    ],
)
def test_parse_time_accepts_common_formats(text, moment):
    assert parse_time(text) == moment.timestamp() == parse_time(format_time(moment.timestamp()))


@pytest.mark.parametrize("text", ["1714555800000", "1.71E+09", "45425.39583", "09:30", "2024-13-01", "inf", "1,5"])
def test_parse_time_refuses_ambiguous_text(text):
    with pytest.raises(CMAEError, match="seconds since 1970"):
        parse_time(text)


@pytest.mark.parametrize(
    ("text", "start", "end"),
    [
        ("2024", "2024-01-01", "2025-01-01"),
        ("Feb 2023", "2023-02-01", "2023-03-01"),
        ("2024/05/31", "2024-05-31", "2024-06-01"),
        ("20240501", "2024-05-01", "2024-05-02"),
        ("31.05.2024", "2024-05-31", "2024-06-01"),
        ("2024-05-01 14:04", "2024-05-01T14:04", "2024-05-01T14:05"),
        ("1 May 2024 09:30:00", "2024-05-01T09:30", "2024-05-01T09:30"),
        ("2024:05:01 09:30:00", "2024-05-01T09:30", "2024-05-01T09:30"),
        ("Wed May 01 2024 09:30:00 GMT+0200", "2024-05-01T07:30Z", "2024-05-01T07:30Z"),
    ],
)
def test_parse_time_gives_start_and_end_of_period(text, start, end):
    assert parse_time(text) == datetime.fromisoformat(start).timestamp()
    assert parse_time(text, period_end=True) == pytest.approx(datetime.fromisoformat(end).timestamp(), abs=1e-3, rel=0)


@pytest.mark.parametrize("text", ["45413", "9999-12-31", "01.05.2024", "5/13/24", "1 May", "2024-05-01 09:30 XYZ"])
def test_parse_time_refuses_ambiguous_or_out_of_range(text):
    with pytest.raises(CMAEError, match=text):
        parse_time(text)


def test_read_manifest_reads_synonyms_and_names_unused_columns(tmp_path, caplog):
    (tmp_path / "a.jpg").touch()
    (path := tmp_path / "list.csv").write_text('File,Name,Date,Time,Shoe\na.jpg,"Ann\nLee",2024-05-01,09:30Z,38\n')
    (sample,) = read_source(path).samples
    assert (sample.pid, sample.time) == ("Ann Lee", 1714555800)
    assert "list.csv: Shoe." in caplog.text


def test_read_domains_excludes_or_refuses_copies(tmp_path):
    rows = np.random.default_rng(0).normal(size=(8, 4))
    for name, selected in (("gallery", rows[:4]), ("one", rows[3:]), ("all", rows[:4])):
        np.save(tmp_path / name, selected)
    assert len(read_gallery_and_probes(tmp_path / "gallery.npy", tmp_path / "one.npy", None)[1]) == 4
    with pytest.raises(CMAEError, match="4 of 4 probes are copies"):
        read_gallery_and_probes(tmp_path / "gallery.npy", tmp_path / "all.npy", None)
