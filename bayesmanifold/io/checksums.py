"""A CRC-32 for each node of an HDF5 file.

HDF5's own checksum filter does not cover text, scalars or attributes.
"""

import json
import zlib
from math import prod
from typing import Any

import h5py
import numpy as np

from bayesmanifold.backend.linalg import split_rows
from bayesmanifold.io import keys

_BLOCK_ENTRIES = 1 << 22
# HDF5's references between dimensions and variables are file offsets.
_SKIPPED_ATTRIBUTES = {"DIMENSION_LIST", "REFERENCE_LIST", keys.CHECKSUMS}


def write_checksums(file: h5py.File) -> None:
    paths = ["/"]
    file.visit(paths.append)
    file.attrs[keys.CHECKSUMS] = json.dumps({path: _compute_checksum(file[path]) for path in paths})


def find_damaged_node(file: h5py.File) -> str | None:
    """Return the path of a node that is absent, or differs from what was saved."""
    for path, expected in json.loads(file.attrs[keys.CHECKSUMS]).items():
        if path not in file or _compute_checksum(file[path]) != expected:
            return path
    return None


def _compute_checksum(node: h5py.Group | h5py.Dataset) -> int:
    checksum = 0
    for name in sorted(node.attrs.keys() - _SKIPPED_ATTRIBUTES):
        checksum = zlib.crc32(name.encode() + _to_bytes(node.attrs[name]), checksum)
    if isinstance(node, h5py.Dataset) and node.size:
        row_size = prod(node.shape[1:])
        for rows in split_rows(len(node), row_size, _BLOCK_ENTRIES) if node.ndim else [()]:
            checksum = zlib.crc32(_to_bytes(node[rows]), checksum)
    return checksum


def _to_bytes(value: Any) -> bytes:
    array = np.asarray(value)
    if array.dtype.kind not in "OSU":
        return array.tobytes()
    return b"\0".join(
        text if isinstance(text, bytes) else str(text).encode() for text in array.flat
    )
