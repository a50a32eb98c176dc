import os
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
SHOW = """
import cmae_reid, importlib.util
from cmae_reid.pages import render_page
from cmae_reid.config_files import find_config
assert b"<h1>" in render_page("page.html")
print(cmae_reid.__file__)
print(importlib.util.find_spec("cmae_reid_torchreid").origin)
print(find_config("paper/viper_x8"))
"""


@pytest.mark.slow
def test_wheel_contains_plugin_templates_and_configs(tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", tmp_path]
    subprocess.run([*install, REPOSITORY], check=True, capture_output=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    shown = subprocess.check_output([sys.executable, "-c", SHOW], cwd=tmp_path, env=environment, text=True)
    assert [Path(line).is_relative_to(tmp_path) for line in shown.splitlines()] == [True] * 3
