import pytest

from cmae_reid import CMAEError
from cmae_reid.devices import resolve_device


@pytest.mark.parametrize(("is_available", "expected"), [(True, "cuda:0"), (False, "cpu")])
def test_auto_device_requires_usable_driver(monkeypatch, is_available, expected):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.is_available", lambda: is_available)
    assert resolve_device("auto") == expected
    if not is_available:
        with pytest.raises(CMAEError, match="NVIDIA driver"):
            resolve_device("cuda")
