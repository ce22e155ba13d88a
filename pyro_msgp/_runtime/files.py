"""The container of saved models: a safetensors file whose header holds a JSON tree. See docs/deployment.md."""

import hashlib
import json
import os
import secrets
import stat
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from .upgrades import has_checksum, upgraded

FORMAT_VERSION = 5

FilePath = str | os.PathLike[str]

_LOADERS = {"model": "load", "predictor": "load_predictor"}


def write_atomically(path: FilePath, content: bytes) -> None:
    """A write that fails leaves any earlier file as it was. One that succeeds keeps that file's permissions."""
    path = Path(path).resolve()
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(path)!r}: there is no such folder.")
    earlier = path.stat() if path.exists() else None
    try:
        partial.touch(0o666 if earlier is None else 0o600, exist_ok=False)
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if earlier is not None:
            _copy_access(earlier, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(earlier: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(earlier.st_mode)
    if path.stat().st_gid != earlier.st_gid:
        try:
            os.chown(path, -1, earlier.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # Those rights were another group's.
    path.chmod(mode)


def write_tree(path: FilePath, kind: str, tree: object) -> None:
    """``tree`` is JSON data, with numeric arrays among its leaves."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: np.ndarray) -> dict[str, str]:
        # A file has one byte order, and no floats beyond 64 bits.
        dtype = np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
        arrays[str(len(arrays))] = np.require(array, dtype, "C")
        return {"array": str(len(arrays) - 1)}

    header = {"pyro_msgp": kind, "format": str(FORMAT_VERSION), "tree": json.dumps(tree, default=set_aside)}
    write_atomically(path, save(arrays, header | {"sha256": _checksum(header, arrays)}))


def read_tree(path: FilePath, kind: str) -> Any:
    name = repr(os.fspath(path))
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {name}.")
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
            _check_header(name, header, kind)
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if has_checksum(header) and header["sha256"] != _checksum(header, arrays):
            raise ValueError(f"{name} is damaged: its content does not match its checksum.")
        tree = json.loads(
            header["tree"], object_hook=lambda item: arrays[item["array"]] if item.keys() == {"array"} else item
        )
        return upgraded(tree, kind, int(header["format"]))
    except (SafetensorError, LookupError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{name} is truncated or damaged, or was not saved by pyro_msgp ({error}).") from error


def _checksum(header: dict[str, str], arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps([header[key] for key in ("pyro_msgp", "format", "tree")]).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _check_header(name: str, header: dict[str, str], kind: str) -> None:
    stored_kind = header.get("pyro_msgp")
    if stored_kind is None:
        raise ValueError(f"{name} is a safetensors file, but was not saved by pyro_msgp.")
    if not header["format"].isdecimal():
        raise ValueError(f"{name} is damaged: its format is not a number.")
    if int(header["format"]) > FORMAT_VERSION:
        raise ValueError(
            f"{name} has format version {header['format']}, from a newer pyro_msgp; this one reads up to "
            f"{FORMAT_VERSION}. Upgrade to open it."
        )
    if stored_kind != kind:
        raise ValueError(f"{name} holds a {stored_kind}, not a {kind}. Open it with {_LOADERS[stored_kind]}.")


def as_python(value: object) -> object:
    """A NumPy scalar as Python's own. ``item`` would leave a long double as it is."""
    if isinstance(value, np.floating):
        return float(value)
    return value.item() if isinstance(value, np.generic) else value


def labels_to_tree(labels: np.ndarray | None) -> dict[str, object] | None:
    if labels is None:
        return None
    items = labels.astype(str).tolist() if labels.dtype.kind in "SM" else labels.tolist()
    items = [as_python(item) for item in items]
    if not all(isinstance(item, str | int | float) for item in items):
        raise ValueError("Only class labels that are text, numbers or NumPy dates can be saved.")
    return {"dtype": labels.dtype.str, "items": items}


def labels_from_tree(tree: Any) -> np.ndarray | None:
    return None if tree is None else np.array(tree["items"], dtype=tree["dtype"])
