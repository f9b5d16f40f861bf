"""State dicts as arrays by key: from memory, or from safetensors files."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxanalog._src.base import checks

_PICKLES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")
_CONVERT = "in PyTorch, write its state_dict() with safetensors.torch.save_file"
_TYPES: dict[str, Any] = {
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    "BOOL": np.bool_,
    "C64": "<c8",
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E4M3FNUZ": jnp.float8_e4m3fnuz,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E5M2FNUZ": jnp.float8_e5m2fnuz,
    "F8_E8M0": jnp.float8_e8m0fnu,
}
"""The types of safetensors whose values fill whole bytes."""


def read(source: Any) -> dict[str, Any]:
    """Return the entries of a state dict, with nested ones under dotted keys."""
    if isinstance(source, str | os.PathLike):
        return _from_files(checks.path("source", source).expanduser())
    example = "a state_dict(), or the path of a safetensors file"
    checks.instance("source", source, kind=Mapping, example=example)
    return dict(_flat(source, ""))


def _flat(entries: Mapping, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in entries.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def as_array(key: str, value: Any) -> np.ndarray:
    """Return an array, or a tensor of PyTorch's, as an array of floats."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (
            value.float() if value.is_floating_point() and value.itemsize < 4 else value
        ).numpy()
    array = np.asarray(value)
    if "float" not in array.dtype.name:
        raise TypeError(f"{key} holds {array.dtype}; give real floats, and dequantise any others")
    return array if array.dtype.itemsize >= 4 else array.astype(np.float32)


def _from_files(path: Path) -> dict[str, Any]:
    if not path.is_dir():
        return _from_file(path)
    files = sorted(f for f in path.glob("*.safetensors") if not f.name.startswith("."))
    if not files:
        raise ValueError(f"{path} has no .safetensors file; name one, or {_CONVERT}")
    entries: dict[str, Any] = {}
    for file in files:
        shard = _from_file(file)
        if twice := entries.keys() & shard.keys():
            raise ValueError(f"{path} has several files with {min(twice)}; name one of them")
        entries |= shard
    return entries


def _from_file(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ValueError(
            f"{path} cannot be read ({error.strerror}); name a safetensors file"
        ) from None
    try:
        tensors = safetensors.deserialize(raw)
    except safetensors.SafetensorError as error:
        if raw.startswith(_PICKLES):
            cause = f"a pickle or a zip file, which is never opened here; {_CONVERT}"
        elif raw.startswith(b"version https://git-lfs"):
            cause = "a Git LFS pointer; fetch the file with git lfs pull"
        else:
            cause = f"truncated, or not safetensors ({error}); download or save it again"
        raise ValueError(f"{path} is {cause}") from None
    for key, tensor in tensors:
        if tensor["dtype"] not in _TYPES:
            raise ValueError(
                f"{key} in {path} holds {tensor['dtype']}; save it with floats of at least 8 bits"
            )
    return {
        key: np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).reshape(tensor["shape"])
        for key, tensor in sorted(tensors)
    }
