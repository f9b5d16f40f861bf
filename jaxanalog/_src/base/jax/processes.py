"""Keeping the processes of `jax.distributed` in step. One process alone sends nothing."""

import builtins
import json
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding
from jax.typing import ArrayLike

T = TypeVar("T")
E = TypeVar("E", bound=Exception)
_SHARED = "Every process raises this."


def put(tree: T, sharding: Sharding) -> T:
    """Lay out a tree over JAX devices. Every process must have the whole of each array."""
    if sharding.is_fully_addressable:
        return cast(T, jax.device_put(tree, sharding))

    def distributed(leaf: ArrayLike) -> jax.Array:
        whole = local(leaf)
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)

    return cast(T, jax.tree.map(distributed, tree))


def local(a: ArrayLike) -> jax.Array | np.ndarray:
    """Return one of this process's copies of a replicated array, and any other array as it is."""
    if not isinstance(a, jax.Array):
        return np.asarray(a)
    return a.addressable_data(0) if a.is_fully_replicated and len(a.sharding.device_set) > 1 else a


def largest(*numbers: int) -> list[int]:
    """Return the largest value that any process has for each number."""
    if jax.process_count() == 1:
        return list(numbers)
    return list(map(int, multihost_utils.process_allgather(np.array(numbers, np.int32)).max(0)))


def on_first(function: Callable[[], T]) -> T:
    """Call a function in the first process. All get its error, or its result through JSON."""
    result = on_each(function if jax.process_index() == 0 else lambda: None)
    return cast(T, result if jax.process_count() == 1 else _sent(result, 0))


def on_each(function: Callable[[], T]) -> T:
    """Call a function in every process. If it fails in any, all raise the error of the first."""
    if (count := jax.process_count()) == 1:
        return function()
    report = None
    try:
        result = function()
    except (OSError, TypeError, ValueError) as error:
        kind = next(k for k in (OSError, TypeError, ValueError) if isinstance(error, k))
        report = kind.__name__, str(error)
    source = count - largest(count - jax.process_index() if report else 0)[0]
    if source == count:
        return result
    name, message = cast(list[str], _sent(report, source))
    raise shared(getattr(builtins, name)(f"in process {source}, {message}" if source else message))


def shared(error: E) -> E:
    """Return an error with the mark that every process raises it."""
    error.add_note(_SHARED)
    return error


def is_shared(error: BaseException) -> bool:
    """Return whether every process is known to have raised an error."""
    return jax.process_count() == 1 or _SHARED in getattr(error, "__notes__", ())


def _sent(value: object, source: int) -> object:
    """Return, in every process, the value that process `source` has. It travels as JSON."""
    text = json.dumps(value).encode()
    size = 1 << largest(len(text))[0].bit_length()  # Few sizes, since each is compiled.
    padded = np.frombuffer(text.ljust(size), np.uint8)
    received = multihost_utils.broadcast_one_to_all(padded, jax.process_index() == source)
    return json.loads(np.asarray(received, np.uint8).tobytes())
