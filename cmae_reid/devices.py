"""Choosing between the CPU and a CUDA device."""

import re
import shutil
import warnings

from cmae_reid.errors import InputError, format_option


def resolve_device(device: str) -> str:
    """Return "cpu" or "cuda:N" for "auto", "cpu", "cuda" or "cuda:N"."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,4}))?", str(device).lower())
    if not match:
        raise InputError(f"{format_option('device')} is {device!r}. Expected auto, cpu, cuda or cuda:N.")
    if match[0] == "cpu" or (match[0] == "auto" and not shutil.which("nvidia-smi")):  # Importing torch takes seconds.
        return "cpu"
    import torch

    # `device_count` alone also counts a GPU whose driver is too old for torch, about which `is_available` warns.
    with warnings.catch_warnings(action="ignore"):
        index, device_count = int(match[1] or 0), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index < device_count:
        return f"cuda:{index}"
    if match[0] == "auto":
        return "cpu"
    raise InputError(
        f"{format_option('device')} is {device}, but torch {torch.__version__} can use {device_count} CUDA device(s). "
        f"Check that the NVIDIA driver supports this build of torch, or give {format_option('device', 'cpu')}."
    )
