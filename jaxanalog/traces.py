"""Working with the result of `ja.grad`: a tree in which traces stand beside ordinary gradients.

Integer, boolean and key leaves pass through every function untouched.
"""

from jaxanalog._src.traces.gradient_trees import (
    clip_by_global_norm,
    dense,
    empty,
    get,
    global_norm,
    join,
    join_stacked,
    remove,
    replace,
    scale,
)

__all__ = [
    "clip_by_global_norm",
    "dense",
    "empty",
    "get",
    "global_norm",
    "join",
    "join_stacked",
    "remove",
    "replace",
    "scale",
]
