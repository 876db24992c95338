"""A model file: a JSON header and NumPy arrays in one zip, whose checksums reveal damage."""

import io
import json
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcpower.learning.forest import Array

MAX_UNPACKED_BYTES = 4 * 10**9

# What zipfile and NumPy raise for bytes that they cannot read. NumPy allocates whatever shape an array claims.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, OSError, RuntimeError),
    *(LookupError, MemoryError, OverflowError, SyntaxError, TypeError),
)


def pack(header: Mapping[str, object], arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, header=np.array(json.dumps(header).encode()), **arrays)
    return buffer.getvalue()


def unpack(data: bytes) -> tuple[dict[str, Any], dict[str, Array]]:
    """Raises ValueError for any damage."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if sum(each.file_size for each in members) > MAX_UNPACKED_BYTES:
                raise ValueError(f"it unpacks to over {MAX_UNPACKED_BYTES // 10**9} GB")
            arrays = {each.filename.removesuffix(".npy"): _array(archive, each) for each in members}
        return json.loads(arrays.pop("header").item()), arrays
    except _DAMAGE as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{member.filename} has an unknown compression")
    with archive.open(member) as file:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
        # The checksum is compared only at a member's end, which a damaged shape would never reach.
        if file.read(1):
            raise ValueError(f"{member.filename} is longer than its shape")
    return array
