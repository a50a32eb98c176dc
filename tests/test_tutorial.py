"""The tutorial runs, and prints the lines that it shows."""

import re
import shlex
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

TUTORIAL_PATH = Path(__file__).parents[1] / "docs" / "tutorial.md"


def test_tutorial_output_matches_documentation(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace, output_lines = {}, []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", TUTORIAL_PATH.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, namespace)
        elif language == "sh":
            results = [cli(*shlex.split(line)[1:]) for line in block.splitlines()]
            assert [(result.status, result.err) for result in results] == [(0, "")] * len(results)
            output_lines = [line for result in results for line in result.out.splitlines()]
        elif language == "text":
            assert set(block.splitlines()) <= set(output_lines)
