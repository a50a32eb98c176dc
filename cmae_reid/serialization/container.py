"""The checksummed safetensors container that holds a model."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from cmae_reid.errors import StorageError
from cmae_reid.serialization.atomic_write import StrPath

FORMAT_VERSION = 5
FIRST_WITH_CHECKSUMS = 3
MAX_HEADER_BYTES = 100_000_000  # As in safetensors.
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "I64": "<i8",
    "I32": "<i4",
    "I16": "<i2",
    "I8": "|i1",
    "U8": "|u1",
    "BOOL": "|b1",
}

Parts = Mapping[str, Mapping[str, Any]]


def _compute_checksum(header: Mapping[str, Any], *data: bytes | memoryview) -> str:
    digest = xxhash.xxh3_64(json.dumps(header).encode())
    for chunk in data:
        digest.update(chunk)
    return digest.hexdigest()


def pack_container(parts: Parts) -> list[bytes | memoryview]:
    """Return the chunks of a safetensors file of `parts`. A part maps names to arrays, JSON values or nested maps.

    The bytes are laid out here because safetensors' own writer needs a copy of every array.
    """
    arrays: list[np.ndarray] = []

    def encode_value(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise StorageError(f"Cannot save {value!r}: only numbers, text, lists and arrays can be saved.")
        arrays.append(value)
        return {"$array": str(len(arrays) - 1)}

    metadata = {"cmae_reid_format": str(FORMAT_VERSION), "contents": json.dumps(parts, default=encode_value)}
    header: dict[str, Any] = {"__metadata__": metadata}
    names = {code: name for name, code in _DTYPES.items()}
    data, offset = [], 0
    for number, array in sorted(enumerate(arrays), key=lambda item: -item[1].itemsize):  # Keeps each one aligned.
        span = [offset, offset + array.nbytes]
        header[str(number)] = {"dtype": names[array.dtype.str], "shape": array.shape, "data_offsets": span}
        data.append(np.ravel(array).data)
        offset += array.nbytes
    metadata["checksum"] = _compute_checksum(header, *data)
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return [len(text).to_bytes(8, "little"), text, *data]


@dataclass(frozen=True)
class SavedFile:
    """The contents of a container. The arrays are read-only."""

    path: StrPath
    parts: dict[str, Any]
    version: int = FORMAT_VERSION

    @contextmanager
    def read_part(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield the part `name`. A missing key or a wrong type in the block raises a `StorageError`."""
        if name not in self.parts:
            raise StorageError(f"{self.path} holds no {name}; it holds: {', '.join(self.parts)}. Check the path.")
        try:
            yield self.parts[name]
        except (KeyError, TypeError, RuntimeError, json.JSONDecodeError) as error:
            raise StorageError(f"The {name} in {self.path} is damaged ({error!r}). Restore it from a copy.") from None


def check_version(version: int, path: StrPath) -> None:
    """Raise a `StorageError` if `version` is newer than FORMAT_VERSION."""
    if version > FORMAT_VERSION:
        raise StorageError(f"{path} has format {version}; this release reads {FORMAT_VERSION}. Upgrade cmae-reid.")


def create_corruption_error(path: StrPath, cause: object) -> StorageError:
    """Return the error for a corrupted file at `path`."""
    return StorageError(f"{path} is damaged ({cause}). Restore it from a copy.")


@contextmanager
def _translate_read_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except KeyError, TypeError, ValueError, AttributeError, RecursionError:
        raise StorageError(f"{path} is truncated or is not a cmae-reid file. Check the path, or restore it.") from None


def unpack_container(packed: np.ndarray, path: StrPath) -> SavedFile:
    """Parse the bytes from `pack_container`. The arrays are views of `packed`, and `path` is for error messages."""
    with _translate_read_errors(path):
        start = 8 + int.from_bytes(packed[:8].tobytes(), "little")
        header, data = json.loads(packed[8:start].tobytes()), packed[start:]
        data.flags.writeable = False
        metadata = header["__metadata__"]
        version = int(metadata["cmae_reid_format"])
        check_version(version, path)

        def resolve_array(value: dict[str, Any]) -> Any:
            if "$array" not in value:
                return value
            entry = header[value["$array"]]
            return data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])

        parts = json.loads(metadata["contents"], object_hook=resolve_array)
        # Either condition triggers verification, because the version or the checksum key may itself be corrupted.
        has_checksum = version >= FIRST_WITH_CHECKSUMS or "checksum" in metadata
        if has_checksum and metadata.pop("checksum", None) != _compute_checksum(header, data.data):
            raise create_corruption_error(path, "its checksum is wrong")
        return SavedFile(path, parts, version)


def read_part_names(path: Path) -> set[str]:
    """Return the names of a container's parts. Only the header is read."""
    with _translate_read_errors(path), path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length if length <= MAX_HEADER_BYTES else 0))
        return set(json.loads(header["__metadata__"]["contents"]))


def read_container(path: Path) -> SavedFile:
    """Read a file that holds the bytes from `pack_container`, and verify its checksum."""
    read_part_names(path)  # Rejects a large file of another kind before it is read.
    with _translate_read_errors(path):
        return unpack_container(np.fromfile(path, np.uint8), path)
