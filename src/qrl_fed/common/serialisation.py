"""Serialisation to msgpack with NumPy arrays, a checksummed envelope for it, and atomic file writes."""

import os
import zlib
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.text import expand_user_path

FORMAT = 4  # the version of the stored files' format
_ARRAY_EXTENSION_TYPE = 1  # msgpack's code for a NumPy array


def pack_value(value: Any) -> bytes:
    """Serialise built-in values and NumPy arrays as msgpack."""

    def encode_array(array: np.ndarray) -> msgpack.ExtType:
        return msgpack.ExtType(_ARRAY_EXTENSION_TYPE, msgpack.packb([array.dtype.str, array.shape, array.tobytes()]))

    return msgpack.packb(value, default=encode_array)


def unpack_value(data: bytes) -> Any:
    """Deserialise the output of `pack_value`, and raise InputError for any other bytes.

    `frombuffer` refuses object arrays, so nothing is ever unpickled.
    """

    def decode_array(_: int, body: bytes) -> np.ndarray:
        dtype, shape, buffer = msgpack.unpackb(body)
        return np.frombuffer(buffer, dtype).reshape(shape).copy()

    try:
        return msgpack.unpackb(data, ext_hook=decode_array, strict_map_key=False)
    except (ValueError, TypeError, OverflowError, SyntaxError) as error:  # NumPy parses a dtype's text as Python
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InputError(f"the data is not msgpack with valid arrays: {cause}") from None


def write_atomically(path: Path, data: bytes) -> None:
    """Write `data` so that, after a crash or a power failure, `path` has either its old contents or all of `data`."""
    temporary_path = path.with_name(path.name + ".partial")
    with temporary_path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def make_paths_absolute(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with each existing path made absolute, so that it is valid in any working directory."""
    values = {key: settings.get(key) for key in ("scenario", "data", "circuit")}
    paths = {key: expand_user_path(value) for key, value in values.items() if isinstance(value, str | Path)}
    return settings | {key: str(path.absolute()) for key, path in paths.items() if path.exists()}


def encode_envelope(kind: str, value: Any) -> bytes:
    """Serialise `value` in an envelope that holds its `kind`, the format version and a CRC-32."""
    body = pack_value(value)
    return msgpack.packb({"kind": kind, "format": FORMAT, "crc32": zlib.crc32(body), "body": body})


def decode_envelope(kind: str, data: bytes, origin: object, any_format: bool = False) -> Any:
    """Verify and deserialise the output of `encode_envelope`.

    Args:
        kind: The kind that the envelope must have.
        data: The envelope.
        origin: The file or message that `data` came from, for error messages.
        any_format: Whether to accept a format version newer than `FORMAT`.

    Returns:
        The value in the envelope.

    Raises:
        InputError: If `data` is corrupt, is of another kind, or has a newer format.
    """
    try:
        envelope = msgpack.unpackb(data)
        is_valid = envelope["kind"] == kind and zlib.crc32(envelope["body"]) == envelope["crc32"]
        is_newer = envelope["format"] > FORMAT
    except ValueError, KeyError, TypeError:
        is_valid = False
    if not is_valid:
        raise InputError(f"{origin} is damaged, or is not a qrl-fed {kind}")
    if is_newer and not any_format:
        raise InputError(f"{origin} has format {envelope['format']}, from a newer qrl-fed: upgrade to open it")
    try:
        return unpack_value(envelope["body"])
    except InputError as error:
        raise InputError(f"{origin} is damaged: {error}") from None
