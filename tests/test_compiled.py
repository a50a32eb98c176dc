import os
import runpy
import shutil
import subprocess
import sys

import pytest

MODULE = """
from cmae_reid.jit import compile_function

@compile_function()
def double(value):
    return 2 * value
"""


def test_kernel_compiles_without_writable_cache(tmp_path):
    """Files stand where numba's directories would go. Unlike permissions, that stops root too."""
    (tmp_path / "kernel.py").write_text(MODULE)
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment |= dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path / "home"))
    code = "import kernel; print(kernel.double(21), kernel.double.stats.cache_path)"
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert shown.split() == ["42", "None"]


@pytest.mark.parametrize("fault", ["unwritable", "truncated"])
def test_kernel_runs_despite_cache_fault(tmp_path, monkeypatch, fault):
    (tmp_path / "kernel.py").write_text(MODULE)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(cache := tmp_path / "cache"))
    first, second = (runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["double"] for _ in range(2))
    assert first(21) == 42
    (index_file,) = cache.rglob("*.nbi")
    if fault == "truncated":
        index_file.write_bytes(b"")
    else:
        shutil.rmtree(cache)
        cache.touch()
    assert second(21) == 42
