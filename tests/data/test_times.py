"""Times as recorders write them, and local times at daylight saving transitions."""

import time
from datetime import datetime

import pytest

from cmae_reid import CMAEError
from cmae_reid.data.sources import read_source
from cmae_reid.data.times import parse_time, to_timestamp


@pytest.fixture
def set_zone():
    with pytest.MonkeyPatch.context() as patch:

        def set_environment(rule):
            patch.setenv("TZ", rule)
            time.tzset()

        yield set_environment
    time.tzset()


def parse_iso_time(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    ("text", "expected_clock"),
    [
        ("2024-05-01 09-30-15", "09:30:15"),
        ("2024-05-01_09-30-15", "09:30:15"),
        ("2024-05-01-09-30-15", "09:30:15"),
        ("2024_05_01_09_30_15", "09:30:15"),
        ("2024-05-01T09-30-15Z", "09:30:15Z"),
        ("2024-05-01T09-05", "09:05"),
        ("2024-05-01 09.30", "09:30"),
        ("2024-05-01 at 09.30.15", "09:30:15"),
        ("2024-05-01 09h30m15s", "09:30:15"),
        ("2024-05-01 09-30-15-123", "09:30:15.123"),
        ("2024-05-01 09-30-15+02:00", "09:30:15+02:00"),
        ("2024-05-01 09-30-05:00", "09:30-05:00"),
        ("2024-05-01 9-30-15 PM", "21:30:15"),
        ("01-May-2024 09-05-10", "09:05:10"),
        ("Wed 2024-05-01 09-05", "09:05"),
        ("20240501_093015_123", "09:30:15.123"),
        ("20240501-0930", "09:30"),
        ("20240501T093015-05", "09:30:15-05:00"),
        ("2024-05-01 09:30-05", "09:30-05:00"),
        ("2024-05-01 09:30 +02:00 (CEST)", "09:30+02:00"),
        ("Wed May 1 09:30:00 +0000 2024", "09:30Z"),
    ],
)
def test_parse_time_reads_any_separator(text, expected_clock):
    expected = parse_iso_time(f"2024-05-01T{expected_clock}")
    assert parse_time(text) == expected
    assert 0 <= parse_time(text, period_end=True) - expected < 60


@pytest.mark.parametrize(
    "text",
    [
        "2024-05-01+02:00",
        "2024-05-01-05:00",
        "2024-05-01 09-30-15-01",
        "20240501-093015-0001",
        "2024-05-01 09:30-15",
        "2024-05-01 09:30+99",
        "2024-05-01T09:30.5",
        "2024 May 1 09-05-10",
        "2024-W18-3T09-05",
    ],
)
def test_parse_time_refuses_doubtful_offset(text):
    with pytest.raises(CMAEError, match="is not a time"):
        parse_time(text)


def test_local_time_at_transition_needs_offset(set_zone):
    set_zone("CET-1CEST,M3.5.0,M10.5.0/3")
    for value in ("2024-10-27T02:30", "27 Oct 2024 02-30", datetime(2024, 10, 27, 2, 30)):
        with pytest.raises(CMAEError, match=r"occurs twice.*02:30:00\+02:00 or .*02:30:00\+01:00"):
            to_timestamp(value)
    with pytest.raises(CMAEError, match="does not exist"):
        parse_time("2024-03-31 02:30")
    expected = parse_iso_time("2024-10-27T01:30Z")
    assert parse_time("2024-10-27 02:30+01:00") == parse_time("2024-10-27 02:30 CET") == expected
    assert to_timestamp(datetime(2024, 10, 27, 2, 30, fold=1)) == expected


def test_date_covers_whole_day_with_transition_at_midnight(set_zone):
    set_zone("<-04>4<-03>,M9.1.6/24,M4.1.6/24")
    assert parse_time("2024-09-08") == parse_iso_time("2024-09-08T01:00-03:00")
    assert parse_time("2024-04-06", period_end=True) == pytest.approx(parse_time("2024-04-07"), abs=1e-3, rel=0)


@pytest.mark.parametrize("clock", ["20:30", "20-30", "20.30.00", "2030"])
def test_manifest_joins_date_and_time_of_day(tmp_path, clock):
    (tmp_path / "a.png").touch()
    (tmp_path / "list.csv").write_text(f"path,date,time\na.png,2024-05-01,{clock}\n")
    assert read_source(tmp_path / "list.csv").samples[0].time == parse_iso_time("2024-05-01T20:30")
