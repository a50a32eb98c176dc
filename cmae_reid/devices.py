"""Choosing between the CPU and a CUDA device."""

import re
import shutil

from cmae_reid.errors import InputError


def resolve_device(device: str) -> str:
    """Return "cpu" or "cuda:N" for "auto", "cpu", "cuda" or "cuda:N"."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", str(device).lower())
    if not match:
        raise InputError(f"--device is {device!r}. Expected auto, cpu, cuda or cuda:N.")
    if match[0] == "cpu" or (match[0] == "auto" and not shutil.which("nvidia-smi")):  # Importing torch takes seconds.
        return "cpu"
    import torch

    index, device_count = int(match[1] or 0), torch.cuda.device_count()
    if index < device_count:
        return f"cuda:{index}"
    if match[0] == "auto":
        return "cpu"
    raise InputError(f"--device is {device}, but torch finds {device_count} CUDA device(s). Give --device cpu.")
