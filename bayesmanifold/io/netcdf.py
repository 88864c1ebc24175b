"""Write a fit's `DataTree` as a netCDF file, with its settings as JSON, and read it back."""

import json
import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np
import xarray as xr

from bayesmanifold.io import keys
from bayesmanifold.io.checksums import find_damaged_node, write_checksums
from bayesmanifold.io.dates import decode_dates, encode_dates


def write_file(
    path: str | os.PathLike[str], tree: xr.DataTree, estimator: str, settings: Mapping[str, Any]
) -> None:
    """Write a temporary file and rename it, so that an existing file survives any failure."""
    tree = tree.map_over_datasets(encode_dates)
    tree.attrs = {
        keys.FORMAT: keys.FORMAT_VERSION,
        keys.RELEASE: version("bayesmanifold"),
        keys.ESTIMATOR: estimator,
        keys.SETTINGS: json.dumps(settings, default=_convert_setting),
    }
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no directory {target.parent}.")
    temporary, is_replacement = target.with_name(f".{uuid.uuid4().hex}.partial"), target.exists()
    try:
        # The file holds the training data, so it is never more readable than its target.
        temporary.touch(0o600 if is_replacement else 0o666, exist_ok=False)
        tree.to_netcdf(temporary, engine="h5netcdf")
        with h5py.File(temporary, "r+") as file:
            write_checksums(file)
        with temporary.open("rb+") as stream:
            os.fsync(stream.fileno())
        if is_replacement:
            _copy_permissions(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    if os.name == "posix":
        status = source.stat()
        for owner in (status.st_uid, -1):  # Only root may change the owner.
            with suppress(PermissionError):
                os.chown(destination, owner, status.st_gid)
    # This covers access control lists, but also copies the modification time.
    shutil.copystat(source, destination)
    os.utime(destination)


def _convert_setting(value: Any) -> Any:
    # A generator has advanced since the fit, so its state would reproduce nothing.
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None
    if callable(value):
        return keys.CALLABLE
    return dict(value) if isinstance(value, Mapping) else np.asarray(value).tolist()


def read_file(
    path: str | os.PathLike[str], estimators: Collection[str]
) -> tuple[xr.DataTree, str, dict[str, Any]]:
    """Return a file's tree, the name of its estimator, and that estimator's settings."""
    with Path(path).expanduser().open("rb") as stream:
        try:
            with h5py.File(stream) as file:
                problem = _find_problem(file, estimators)
            tree = None if problem else _read_tree(stream)
        except (OSError, ValueError, LookupError, RuntimeError, TypeError) as error:
            raise ValueError(
                f"{path} is not a valid netCDF file: it is cut off, damaged or of another kind."
            ) from error
    if tree is None:
        raise ValueError(f"{path} {problem}")
    attributes, tree.attrs = tree.attrs, {}
    return tree, attributes[keys.ESTIMATOR], json.loads(attributes[keys.SETTINGS])


def _find_problem(file: h5py.File, estimators: Collection[str]) -> str | None:
    if keys.FORMAT not in file.attrs:
        return "is a netCDF file, but not a fit saved by bayesmanifold."
    if (format_version := np.asarray(file.attrs[keys.FORMAT]).item()) > keys.FORMAT_VERSION:
        return (
            f"has format {format_version}, newer than this release reads ({keys.FORMAT_VERSION}). "
            "Upgrade bayesmanifold."
        )
    if (name := file.attrs[keys.ESTIMATOR]) not in estimators:
        return f"holds a {name}, which this release lacks. Upgrade bayesmanifold."
    if (format_version > 1 or keys.CHECKSUMS in file.attrs) and (node := find_damaged_node(file)):
        return f"is damaged: {node!r} does not match its checksum. Restore it from a backup."
    return None


def _read_tree(stream: BinaryIO) -> xr.DataTree:
    # By default xarray decodes to nanoseconds, which span only the years 1678 to 2261.
    coder = xr.coders.CFDatetimeCoder(time_unit="s")
    stream.seek(0)
    with xr.open_datatree(stream, engine="h5netcdf", decode_times=coder) as tree:
        return tree.load().map_over_datasets(decode_dates)
