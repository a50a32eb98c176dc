"""The manual's samples run, and its links lead somewhere."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from cmae_reid.data.synthetic_site import film_site

REPOSITORY = Path(__file__).parents[1]
SMALL_TRAINING_INPUT = "data.height", 64, "data.width", 32, "data.workers", 0
SITE_PERSON_COUNT = 10
BACKBONE_PERSON_COUNT = 8  # Below 12 labelled people, a fit skips the cross-validation of its parameters.


def extract_samples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", (REPOSITORY / page).read_text(), re.DOTALL | re.MULTILINE)


def copy_site_subset(site_directory, destination):
    """Copy the crops and the manifest rows of the first SITE_PERSON_COUNT people."""
    table = pd.read_csv(site_directory / "manifest.csv").query(f"track % 100 < {SITE_PERSON_COUNT}")
    for path in table["path"]:
        (destination / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(site_directory / path, destination / path)
    table.to_csv(destination / "manifest.csv", index=False)


def copy_people(source, destination, person_count):
    for directory in sorted(source.iterdir())[:person_count]:
        shutil.copytree(directory, Path(destination, directory.name))


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *sorted(
            f"docs/{path.name}"
            for path in REPOSITORY.glob("docs/*.md")
            if extract_samples(path) and path.stem != "tutorial"
        ),
    ],
)
@pytest.mark.slow
def test_docs_samples_run(
    page, request, cli, image_directory, site_directory, model_file, draw_viper, tmp_path, monkeypatch
):
    samples = extract_samples(page)
    if page == "README.md":  # A sample that torchreid.md repeats is run there.
        samples = [sample for sample in samples if sample not in extract_samples("docs/torchreid.md")]
    text = "".join(code for _, code in samples)
    if "import onnxruntime" in text:
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    uses_backbone = "osnet" in text
    for domain in ("gallery", "probes"):
        copy_people(image_directory / domain, domain, BACKBONE_PERSON_COUNT if uses_backbone else None)
    copy_site_subset(site_directory, tmp_path / "crops")
    shutil.copy(model_file, "people.cmae")
    if uses_backbone:
        shutil.copy(request.getfixturevalue("small_input_osnet"), ".")
    if "--root data" in text:
        draw_viper(tmp_path / "data", 40)
        shutil.copytree(image_directory / "gallery", "shop/near")
        shutil.copytree(image_directory / "probes", "shop/far")
    if "site/near.mp4" in text:
        film_site("site", person_count=2)
    names = {}
    for language, code in samples:
        if language == "python":
            exec(code, names)
        elif ".venv" not in code:  # `.ci/run` runs those.
            for line in code.splitlines():
                overrides = SMALL_TRAINING_INPUT if line.startswith("cmae-reid train") else ()
                assert cli(*shlex.split(line.removeprefix("cmae-reid ")), *overrides).status == 0, line


@pytest.mark.slow
def test_command_reference_is_current(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    expected = runpy.run_path(str(REPOSITORY / "docs" / "hooks.py"))["render_commands"](cli("train", "--help").out)
    assert (REPOSITORY / "docs" / "commands.md").read_text().split() == expected.split(), "Run python docs/hooks.py."


def test_ci_runs_readme_test_command():
    (command,) = (line for _, code in extract_samples("README.md") for line in code.splitlines() if "pytest" in line)
    assert command in (REPOSITORY / ".ci" / "run").read_text()


@pytest.mark.parametrize("page", [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md")], ids=lambda page: page.name)
def test_docs_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([\w/.-]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
