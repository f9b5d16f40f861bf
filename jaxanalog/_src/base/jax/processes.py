"""Keeping the processes of `jax.distributed` in step. With one process, all of this is plain."""

import builtins
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding

T = TypeVar("T")
E = TypeVar("E", bound=Exception)
_SHARED = "Every process raises this."


def put(tree: T, sharding: Sharding) -> T:
    """Return arrays that every process has whole, laid out over devices."""
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)

    def one(a: Any) -> jax.Array:
        a = local(a)
        return jax.make_array_from_callback(a.shape, sharding, lambda index: a[index])

    return jax.tree.map(one, tree)


def local(a: Any) -> Any:
    """Return one of this process's copies of a replicated array."""
    if not isinstance(a, jax.Array):
        return np.asarray(a)
    return a.addressable_data(0) if a.is_fully_replicated and len(a.sharding.device_set) > 1 else a


def largest(*numbers: int) -> list[int]:
    """Return the largest value that any process has for each number."""
    if jax.process_count() == 1:
        return list(numbers)
    return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(0).tolist()


def on_first(function: Callable[[], Any]) -> Any:
    """Call a function in the first process. All get its error, or its result through JSON."""
    result = on_each(function if jax.process_index() == 0 else lambda: None)
    return result if jax.process_count() == 1 else _sent(result, 0)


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
    name, message = _sent(report, source)
    raise shared(getattr(builtins, name)(f"in process {source}, {message}" if source else message))


def shared(error: E) -> E:
    """Return an error with the mark that every process raises it."""
    error.add_note(_SHARED)
    return error


def is_shared(error: BaseException) -> bool:
    """Return whether every process is known to have raised an error."""
    return jax.process_count() == 1 or _SHARED in getattr(error, "__notes__", ())


def _sent(value: Any, source: int) -> Any:
    text = json.dumps(value).encode()
    size = 1 << largest(len(text))[0].bit_length()  # Few sizes, since each is compiled.
    own = np.frombuffer(text.ljust(size), np.uint8)
    received = multihost_utils.broadcast_one_to_all(own, jax.process_index() == source)
    return json.loads(np.asarray(received, np.uint8).tobytes())
