"""Loading torch checkpoints without executing code from them.

`torch.load(weights_only=True)` reads only the zip format of torch 1.6 and later. Much of torchreid's model zoo is
older: three header pickles, the checkpoint's pickle, the pickled storage keys, and each storage's length and data.
"""

import pickle
import tarfile
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from unittest import mock

import numpy as np
import torch

from cmae_reid.extension import InputError

_torch_load = torch.load
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}
# torchreid saves rank-1 as a NumPy scalar, which torch rejects by default.
_NUMPY_SCALAR: Any = np.float32(0).__reduce__()[0]
_SAFE_GLOBALS: list[Any] = [
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    np.dtype,
    np.dtypes.Float32DType,
    np.dtypes.Float64DType,
    np.dtypes.Int64DType,
]


class _ScalarType:
    """Replaces `numpy.dtype`, whose pickled state could describe Python objects."""

    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: object) -> None:
        pass


def _rebuild_scalar(scalar_type: _ScalarType, data: str | bytes) -> float:
    return np.frombuffer(_encode_bytes(data) if isinstance(data, str) else data, scalar_type.code).item()


def _encode_bytes(text: str, encoding: str = "latin1") -> bytes:
    """Return `text` as bytes. Pickle protocol 2 stores bytes as Latin-1 text."""
    return text.encode("latin1")


def _rebuild_tensor(
    storage: torch.Tensor, offset: int, size: Sequence[int], stride: Sequence[int], *_: object
) -> torch.Tensor:
    return storage.as_strided(size, stride, offset)


def _rebuild_parameter(tensor: torch.Tensor, *_: object) -> torch.Tensor:
    return tensor


_LEGACY_GLOBALS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "_codecs.encode": _encode_bytes,
    "numpy.dtype": _ScalarType,
    "numpy.core.multiarray.scalar": _rebuild_scalar,
    "numpy._core.multiarray.scalar": _rebuild_scalar,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": _rebuild_parameter,
    **{f"{module}.{name}": dtype for module in ("torch", "torch.cuda") for name, dtype in _STORAGE_DTYPES.items()},
}


class _LegacyUnpickler(pickle.Unpickler):
    """Resolves only `_LEGACY_GLOBALS`, and allocates an empty one-dimensional tensor in `storages` for each storage."""

    def __init__(self, file: BinaryIO, storages: dict[str, torch.Tensor]) -> None:
        super().__init__(file, encoding="latin1")  # Python 2 pickled bytes as text.
        self.storages = storages

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _LEGACY_GLOBALS:
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return _LEGACY_GLOBALS[f"{module}.{name}"]

    def persistent_load(self, identifier: Any) -> torch.Tensor:
        _, dtype, key, _, length, view = identifier
        if view is not None:
            raise pickle.UnpicklingError("it has views of storages, which torch 0.4 and later do not write")
        if key not in self.storages:
            self.storages[key] = torch.empty(length, dtype=dtype)
        return self.storages[key]


def _load_legacy_format(file: BinaryIO) -> Any:
    storages: dict[str, torch.Tensor] = {}

    def read_pickle() -> Any:
        return _LegacyUnpickler(file, storages).load()

    if read_pickle() != torch.serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError("torch.save did not write it")
    _protocol_version, _system_info, checkpoint, keys = (read_pickle() for _ in range(4))
    if sorted(keys) != sorted(storages):
        raise pickle.UnpicklingError("its list of storages is incomplete")
    for key in keys:
        buffer = storages[key].view(torch.uint8).numpy().data
        expected_header = len(storages[key]).to_bytes(8, "little")
        if file.read(8) != expected_header or file.readinto(buffer) != buffer.nbytes:  # type: ignore[attr-defined]
            raise pickle.UnpicklingError("it is truncated")
    return checkpoint


def _load_zip_format(path: Path) -> Any:
    with torch.serialization.safe_globals(_SAFE_GLOBALS):
        if unsafe_globals := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            raise pickle.UnpicklingError(f"it would call {min(unsafe_globals)}")
        return _torch_load(path, map_location="cpu", weights_only=True)


def load_checkpoint(path: Path) -> Any:
    """Return what `torch.save` wrote, with every tensor on the CPU.

    Raises:
        InputError: If the file is corrupt, or its pickle names a callable that plain weights do not need.
    """
    try:
        if zipfile.is_zipfile(path):
            return _load_zip_format(path)
        with path.open("rb") as file:
            return _load_legacy_format(file)
    except (OSError, pickle.UnpicklingError, EOFError, ValueError, TypeError, RuntimeError, LookupError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{path} is not a checkpoint of plain weights: {reason}.") from None


@contextmanager
def redirect_torch_load() -> Iterator[None]:
    """Make `torch.load` use `load_checkpoint`, for the pretrained weights that torchreid downloads and loads itself."""

    def load_download(path: str, *arguments: Any, **options: Any) -> Any:
        if tarfile.is_tarfile(path):  # Only torchvision's oldest ResNets, from download.pytorch.org, have this format.
            return _torch_load(path, *arguments, **options)
        return load_checkpoint(Path(path))

    with mock.patch.object(torch, "load", load_download):
        yield
