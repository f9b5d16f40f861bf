"""Leaves by name, as Orbax stores them. Python's own values, and empty arrays, stay in the index.

A *target* is the leaf whose place a saved one takes. It gives the type and the sharding, and may be
abstract.
"""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import PyTree, is_key
from jaxanalog._src.storage.checkpoint.folders import ARRAYS, Entry, Saved


def entry_of(name: str, leaf: object) -> Entry:
    """Return what the index says about a leaf, or refuse one that cannot be saved."""
    if isinstance(leaf, int | float | str) and type(leaf) in (bool, int, float, str):
        return {"value": leaf}
    if checks.is_traced(leaf):
        raise TypeError(f"{name} is traced; save outside jit")
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic) or not (
        is_key(leaf) or leaf.dtype == np.bool_ or jnp.issubdtype(leaf.dtype, jnp.number)
    ):
        found = "abstract" if isinstance(leaf, jax.ShapeDtypeStruct) else checks.describe(leaf)
        raise TypeError(
            f"{name} is {found}; a checkpoint holds arrays of numbers, numbers and text"
        )
    if isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(f"{name} has been donated to a step; save what that step returned")
    if isinstance(leaf, jax.Array) and is_key(leaf):
        implementation = str(jax.random.key_impl(leaf))
        return {"shape": list(leaf.shape), "dtype": str(leaf.dtype), "key": implementation}
    entry: Entry = {"shape": list(leaf.shape), "dtype": leaf.dtype.name}
    if getattr(leaf, "weak_type", False):
        entry["is_weak"] = True
    return entry


def shape_of(entry: Entry) -> tuple[int, ...]:
    """Return a saved leaf's shape."""
    return tuple(entry.get("shape", ()))


def _is_stored(entry: Entry) -> bool:
    """Return whether Orbax stores a leaf. The index alone describes the others."""
    return "shape" in entry and math.prod(entry["shape"]) > 0


def _stored_name(name: str) -> str:
    """Return a name that is safe on any file system, and that no other name maps to."""
    safe = (c if c.isascii() and (c.isalnum() or c in "_/") else f"-{ord(c):x}-" for c in name)
    return "".join(safe).replace("/", ".")


def to_store(
    leaves: Mapping[str, PyTree], entries: Mapping[str, Entry]
) -> dict[str, jax.Array | np.ndarray]:
    """Return the arrays that Orbax is to write, under their stored names."""

    def data(leaf: PyTree) -> jax.Array | np.ndarray:
        leaf = jax.random.key_data(leaf) if is_key(leaf) else leaf
        if isinstance(leaf, jax.Array) and (
            jax.process_count() == 1 or not leaf.is_fully_addressable
        ):
            return leaf
        return np.asarray(leaf)  # Orbax refuses a JAX array that only one of many processes has.

    return {_stored_name(k): data(leaves[k]) for k, entry in entries.items() if _is_stored(entry)}


def sharding_of(leaf: PyTree) -> Sharding | None:
    """Return where a leaf has been put, or None if JAX is free to choose."""
    is_put = isinstance(leaf, jax.ShapeDtypeStruct) or getattr(leaf, "committed", False)
    sharding = leaf.sharding if is_put else None
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        mesh = jax.sharding.get_mesh()
        is_current = mesh.abstract_mesh == sharding.mesh and not mesh.empty
        return sharding.update(mesh=mesh) if is_current else None
    return sharding


def read(saved: Saved, targets: Mapping[str, PyTree]) -> dict[str, PyTree]:
    """Return saved leaves by name, with the types and the shardings of their targets."""
    import orbax.checkpoint as ocp  # This takes a second.

    entries = {name: saved.index_file["arrays"][name] for name in targets}
    for name, target in targets.items():
        _check_fit(name, entries[name], target)

    def request_for(target: PyTree) -> ocp.RestoreArgs:
        if (sharding := sharding_of(target)) is None:
            return ocp.RestoreArgs(restore_type=np.ndarray)
        return ocp.ArrayRestoreArgs(sharding=sharding)

    requests = {_stored_name(k): request_for(targets[k]) for k in targets if _is_stored(entries[k])}
    arguments = ocp.args.PyTreeRestore(dict.fromkeys(requests, 0), requests, partial_restore=True)
    with ocp.PyTreeCheckpointer() as checkpointer:
        found = checkpointer.restore(saved.path / ARRAYS, arguments) if requests else {}
    return {k: _converted(found.get(_stored_name(k)), entries[k], targets[k]) for k in targets}


def _dtype(target: PyTree) -> np.dtype:
    """Return the type that JAX would give a target's array, such as float32 for float64."""
    is_abstract = isinstance(target, jax.ShapeDtypeStruct) and not is_key(target)
    dtype: np.dtype = jax.dtypes.canonicalize_dtype(target.dtype) if is_abstract else target.dtype
    return dtype


def _check_fit(name: str, entry: Entry, target: PyTree) -> None:
    """Refuse a saved leaf that cannot take the place of its target without loss."""
    shape, wanted = shape_of(entry), tuple(getattr(target, "shape", ()))
    if shape != wanted:
        is_replicated = shape[1:] == wanted or shape == wanted[1:]
        hint = ". Under pmap, save and load one replica" if is_replicated else ""
        raise ValueError(
            f"{name} has shape {shape} in the checkpoint and {wanted} here; load it into the model"
            f" that was saved{hint}"
        )
    value = entry.get("value")
    saved = entry.get("dtype", type(value).__name__)
    here = str(_dtype(target)) if hasattr(target, "dtype") else type(target).__name__
    if saved == here:
        return
    if "key" in entry or is_key(target) or "str" in (saved, here):
        fits = False
    elif not hasattr(target, "dtype"):  # A step turns Python's numbers into arrays.
        fits = True
    elif "dtype" in entry:
        fits = np.can_cast(jnp.dtype(saved), jnp.dtype(here))
    elif isinstance(value, float):
        fits = jnp.issubdtype(jnp.dtype(here), jnp.inexact)
    else:
        fits = np.array(value).astype(jnp.dtype(here)) == value
    if not fits:
        raise ValueError(
            f"{name} has type {saved} in the checkpoint and {here} here, which cannot hold it; load"
            " it with its own type, and cast it after"
        )


def _converted(stored: jax.Array | np.ndarray | None, entry: Entry, target: PyTree) -> PyTree:
    """Return a saved leaf in its target's form. `stored` is None if only the index has the leaf."""
    if not hasattr(target, "dtype"):
        return entry["value"] if stored is None else stored.item()
    value: PyTree = entry.get("value", 0)
    if isinstance(target, np.ndarray | np.generic):
        if stored is None:
            stored = np.full(target.shape, value, target.dtype)
        array = stored.astype(target.dtype)
        return array if isinstance(target, np.ndarray) else array[()]
    if stored is None:
        return jnp.full(target.shape, value, target.dtype, device=sharding_of(target))
    # `jnp.array` copies into a buffer of XLA's own, which can be donated.
    if "key" in entry:
        return jax.random.wrap_key_data(jnp.array(stored), impl=entry["key"])
    is_on_host = isinstance(stored, np.ndarray)
    array = jnp.array(stored, _dtype(target)) if is_on_host else stored.astype(target.dtype)
    return _weakly_typed(array) if entry.get("is_weak") else array


def _weakly_typed(array: jax.Array | np.ndarray) -> jax.Array | np.ndarray:
    """Return an array that takes the type of those it meets, as a Python number does."""
    zeros = jnp.full(array.shape, np.zeros((), array.dtype).item(), device=sharding_of(array))
    return zeros.at[...].set(array) if zeros.dtype == array.dtype else array
