import pytest

from cmae_reid import CMAEError
from cmae_reid.config_files import read_settings


def build_doubling_aliases(first, step):
    return "\n".join([f"a0: &a0 {first}", *(f"a{n}: &a{n} " + step.replace("*", f"*a{n - 1}") for n in range(1, 40))])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (build_doubling_aliases("[x]", "[*, *, *, *]"), "20,000 values"),
        (build_doubling_aliases("{x: 1}", "{<<: [*, *, *, *]}"), "20,000 values"),
        (build_doubling_aliases("[x]", "[*]"), "20 levels"),
        ("a: " + "[" * 5000 + "]" * 5000, "20 levels"),
        ("a: &a [*a]", "contains itself"),
        ("a: 1\nb: 2\na: 3", "given again on line 3"),
        ("a: 2024-13-45", "not valid YAML"),
        ("a: " + "9" * 5000, "not valid YAML"),
        ("#" * 100_001, "100,000 bytes"),
    ],
    ids=lambda value: value[:24],
)
def test_config_loader_enforces_limits(tmp_path, text, message):
    (path := tmp_path / "config.yaml").write_text(text)
    with pytest.raises(CMAEError, match=message):
        read_settings(path, [])


def test_config_overrides_enforce_limits():
    for override in (("a", "[" * 5000), ("a." * 5000, "1")):
        with pytest.raises(CMAEError, match="20 levels"):
            read_settings(None, [override])


def test_config_override_of_alias_keeps_anchor(tmp_path):
    (path := tmp_path / "config.yaml").write_text("a: &shared {dim: 1}\nb: *shared")
    assert read_settings(path, [("b.dim", "2")]) == {"a": {"dim": 1}, "b": {"dim": 2}}
