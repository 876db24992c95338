"""A model file: a JSON header and NumPy arrays in one zip, whose checksums reveal damage."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcpower.learning.forest import Array


def pack(header: Mapping[str, object], arrays: Mapping[str, Array]) -> bytes:
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, header=np.array(json.dumps(header).encode()), **arrays)
    return buffer.getvalue()


def unpack(data: bytes) -> tuple[dict[str, Any], dict[str, Array]]:
    with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
        arrays = dict(archive)
    return json.loads(arrays.pop("header").item()), arrays
