"""Leaves by name, to and from Orbax. Python's own values, and empty arrays, stay in the index."""

import errno
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import is_key
from jaxanalog._src.storage.checkpoint.folders import ARRAYS, Saved

Entry = dict[str, Any]
_PLAIN = (bool, int, float, str)
_ARRAYS = (jax.Array, np.ndarray, np.generic)


def entry(name: str, leaf: Any) -> Entry:
    """Return what the index says about a leaf."""
    if type(leaf) in _PLAIN:
        return {"value": leaf}
    if checks.is_traced(leaf):
        raise TypeError(f"{name} is traced; save outside jit")
    if not isinstance(leaf, _ARRAYS) or not (is_key(leaf) or _is_numeric(leaf.dtype)):
        found = "abstract" if isinstance(leaf, jax.ShapeDtypeStruct) else checks.describe(leaf)
        raise TypeError(
            f"{name} is {found}; a checkpoint holds arrays of numbers, numbers and text"
        )
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(f"{name} has been donated to a step; save what that step returned")
    if is_key(leaf):
        return {"shape": list(leaf.shape), "dtype": str(leaf.dtype), "key": _impl(leaf)}
    weak = {"is_weak": True} if getattr(leaf, "weak_type", False) else {}
    return {"shape": list(leaf.shape), "dtype": leaf.dtype.name} | weak


def _is_numeric(dtype: Any) -> bool:
    return dtype == np.bool_ or jnp.issubdtype(dtype, jnp.number)


def _impl(key: Any) -> str:
    return str(jax.random.key_impl(key))


def _is_stored(entry: Entry) -> bool:
    return "shape" in entry and math.prod(entry["shape"]) > 0


def _stored_name(name: str) -> str:
    """Return a name that is safe on any file system, and that no other maps to."""
    safe = (c if c.isascii() and (c.isalnum() or c in "_/") else f"-{ord(c):x}-" for c in name)
    return "".join(safe).replace("/", ".")


def write(path: Path, leaves: Mapping[str, Any], entries: Mapping[str, Entry]) -> None:
    """Store the arrays. Each process writes its own shards."""
    import orbax.checkpoint as ocp  # This takes a second.

    def data(a: Any) -> Any:
        a = jax.random.key_data(a) if is_key(a) else a
        is_local = not isinstance(a, jax.Array) or (
            jax.process_count() > 1 and a.is_fully_addressable
        )
        return np.asarray(a) if is_local else a

    tree = {_stored_name(k): data(leaves[k]) for k, entry in entries.items() if _is_stored(entry)}
    if not tree:
        return
    logging.getLogger("absl").addFilter(_is_no_traceback)
    try:
        with ocp.PyTreeCheckpointer() as checkpointer:
            checkpointer.save(path, tree)
    except ValueError as error:  # TensorStore reports the system's errors so.
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS):
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code)) from error
        raise
    finally:
        logging.getLogger("absl").removeFilter(_is_no_traceback)
    if jax.process_index() == 0 and (marker := path / "commit_success.txt").exists():
        marker.write_text("whole\n")  # Orbax put the folder's full path in it.


def _is_no_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs the error that is about to be raised."""
    return record.levelno < logging.ERROR


def sharding_of(leaf: Any) -> Sharding | None:
    """Return where a leaf has been put, or None if JAX is free to choose."""
    is_put = isinstance(leaf, jax.ShapeDtypeStruct) or getattr(leaf, "committed", False)
    sharding = leaf.sharding if is_put else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()
        return (
            sharding.update(mesh=mesh)
            if mesh.abstract_mesh == sharding.mesh and not mesh.empty
            else None
        )
    return sharding


def shape_of(entry: Entry) -> tuple[int, ...]:
    """Return a saved leaf's shape."""
    return tuple(entry.get("shape", ()))


def _dtype(like: Any) -> Any:
    is_jax = isinstance(like, jax.ShapeDtypeStruct) and not is_key(like)
    return jax.dtypes.canonicalize_dtype(like.dtype) if is_jax else like.dtype


def check_fit(name: str, entry: Entry, like: Any) -> None:
    """Refuse a saved leaf that cannot take the place of another without loss."""
    shape, wanted = shape_of(entry), tuple(getattr(like, "shape", ()))
    if shape != wanted:
        is_copied = shape[1:] == wanted or shape == wanted[1:]
        hint = ". Under pmap, save and load one replica" if is_copied else ""
        raise ValueError(
            f"{name} has shape {shape} in the checkpoint and {wanted} here; load it into the model"
            f" that was saved{hint}"
        )
    value = entry.get("value")
    saved = entry.get("dtype", type(value).__name__)
    own = str(_dtype(like)) if hasattr(like, "dtype") else type(like).__name__
    if saved == own:
        return
    if "key" in entry or is_key(like) or "str" in (saved, own):
        fits = False
    elif not hasattr(like, "dtype"):  # A step turns Python's numbers into arrays.
        fits = True
    elif "dtype" in entry:
        fits = np.can_cast(jnp.dtype(saved), jnp.dtype(own))
    else:
        is_whole = not isinstance(value, float) and np.array(value).astype(jnp.dtype(own)) == value
        fits = is_whole or (
            isinstance(value, float) and jnp.issubdtype(jnp.dtype(own), jnp.inexact)
        )
    if not fits:
        raise ValueError(
            f"{name} has type {saved} in the checkpoint and {own} here, which cannot hold it; load"
            " it with its own type, and cast it after"
        )


def read(saved: Saved, likes: Mapping[str, Any]) -> dict[str, Any]:
    """Return saved leaves with the types and the shardings of others."""
    import orbax.checkpoint as ocp

    entries = {name: saved.record["arrays"][name] for name in likes}
    for name, like in likes.items():
        check_fit(name, entries[name], like)

    def how(like: Any) -> Any:
        if (sharding := sharding_of(like)) is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=sharding)

    ways = {_stored_name(k): how(like) for k, like in likes.items() if _is_stored(entries[k])}
    request = ocp.args.PyTreeRestore(dict.fromkeys(ways, 0), ways, partial_restore=True)
    with ocp.PyTreeCheckpointer() as checkpointer:
        found = checkpointer.restore(saved.path / ARRAYS, request) if ways else {}
    return {k: _like(like, entries[k], found.get(_stored_name(k))) for k, like in likes.items()}


def _like(like: Any, entry: Entry, a: Any) -> Any:
    if not hasattr(like, "dtype"):
        return entry["value"] if a is None else a.item()
    if isinstance(like, np.ndarray | np.generic):
        a = (
            np.full(like.shape, entry.get("value", 0), like.dtype)
            if a is None
            else a.astype(like.dtype)
        )
        return a if isinstance(like, np.ndarray) else a[()]
    if a is None:
        return jnp.full(like.shape, entry.get("value", 0), like.dtype, device=sharding_of(like))
    # The copy has a buffer of XLA's own, which can be donated.
    if "key" in entry:
        return jax.random.wrap_key_data(jnp.array(a), impl=entry["key"])
    a = jnp.array(a, _dtype(like)) if isinstance(a, np.ndarray) else a.astype(like.dtype)
    return _weakened(a) if entry.get("is_weak") else a


def _weakened(a: jax.Array) -> jax.Array:
    """Return an array that takes the type of those it meets, as a Python number does."""
    zeros = jnp.full(a.shape, np.zeros((), a.dtype).item(), device=sharding_of(a))
    return zeros.at[...].set(a) if zeros.dtype == a.dtype else a
