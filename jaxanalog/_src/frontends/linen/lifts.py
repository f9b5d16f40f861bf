"""Getting keys and state to layers inside `nn.scan` and `nn.vmap`, whose filters name neither.

A lifted transformation, or lift, drops the streams and collections that it does not name. So for
the length of a call, keys and state travel in the kernel's box, and are sliced as the kernel is.
"""

from collections.abc import Callable, Iterator, Mapping

import jax
from flax import linen as nn
from flax.core import Scope
from jax import Array

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends import call_stack
from jaxanalog._src.frontends.linen.linen_crossbars import (
    COLLECTION,
    crossbars,
    kernel_name,
    marked_layers,
    subtree,
    unfrozen,
    with_crossbars,
)
from jaxanalog._src.model.reconfiguration import layer_key
from jaxanalog._src.read.analog_weight import (
    AnalogWeight,
    attachments_of,
    layer_placement,
    with_attachments,
)
from jaxanalog._src.read.product import READS, WEIGHTS
from jaxanalog._src.traces.paths import is_analog

CARRIED = "carried"
"""The name under which a kernel's box carries its layer's keys and state."""


def key_from_outside(scope: Scope, stream: str) -> Array | None:
    """Return a layer's key from a stream that `apply` got, and a lift around the layer dropped.

    `scope` is the layer's. The key is the same at each step of the lift, or None if `apply` did not
    get the stream.
    """
    outer = _scope_around(scope)
    while outer is not None and not outer.has_rng(stream):
        outer = _scope_around(outer)
    if outer is None:
        return None
    if _lifts(scope, "jit") > _lifts(outer, "jit"):  # Its program would keep this one key.
        raise ValueError(
            f"{'/'.join(scope.path)} lies in nn.jit, within a lift that drops the stream"
            f" {stream!r}; name that in the lift's split_rngs"
        )
    outer.rng_counters[stream] += 1
    purpose = f"{stream} {outer.rng_counters[stream]}"
    return layer_key(outer.rngs[stream].as_jax_rng(), "/".join(scope.path), purpose)


def _scope_around(scope: Scope) -> Scope | None:
    """Return the scope just outside the lift around `scope`. It has the same counters of keys."""
    root = scope.root
    for other in _scopes_in_use() if _lifts(root) else ():
        if other.rng_counters is root.rng_counters and _lifts(other) < _lifts(root):
            return other
    if _lifts(root, "scan") or _lifts(root, "vmap"):
        raise ValueError(
            f"{'/'.join(scope.path)} cannot tell whether apply got the stream {WEIGHTS!r}; name"
            " that in the split_rngs of the lift around it, or convert the model"
        )
    return None


def _scopes_in_use() -> Iterator[Scope]:
    """Yield the scopes of the running calls. A lift holds its own in a list."""
    for frame in call_stack.frames():
        for value in frame.f_locals.values():
            items = value if type(value) in (list, tuple) else [value]
            yield from (item for item in items if type(item) is Scope)


def _lifts(scope: Scope, kind: str = "") -> int:
    """Return the number of lifts around a scope, of one kind such as "scan" or of any."""
    return "/".join(scope.debug_path).count(f"{kind}(")


def carrying(
    module: nn.Module, lifted: Mapping[str, bool], function: Callable[[nn.Module], PyTree]
) -> PyTree:
    """Return `function(module)`, with keys and state in the kernels' boxes of the lifted layers.

    `lifted` says for each such layer's path whether its lift's steps share one kernel. If they do,
    the layer gets no key for its reads, since steps with equal inputs would repeat the noise.
    """
    keys = {name: module.make_rng(name) for name in (READS, WEIGHTS) if module.has_rng(name)}
    state = module.variables.get(COLLECTION, {})

    def pack(variables: PyTree) -> PyTree:
        variables = unfrozen(variables)
        for path, params in marked_layers(variables.get("params", {})):
            box, name = params[kernel_name(params)], "/".join(path)
            if name in lifted:
                stack = box.shape[: len(box.shape) - len(layer_placement(box).shape)]
                carried = dict(subtree(state, path)) | {
                    stream: jax.random.split(layer_key(key, name, stream), stack)
                    for stream, key in keys.items()
                    if stream == WEIGHTS or not lifted[name]
                }
                attachments = attachments_of(box) | {CARRIED: carried}
                params["kernel"] = with_attachments(box, attachments)
        return variables

    def unpack(variables: PyTree) -> PyTree:
        def bare(box: PyTree) -> PyTree:
            if not isinstance(box, AnalogWeight) or not attachments_of(box):
                return box
            attachments = {
                name: value for name, value in attachments_of(box).items() if name != CARRIED
            }
            return with_attachments(box, attachments)

        return jax.tree.map(bare, variables, is_leaf=is_analog)

    is_mutable = module.is_mutable_collection("params")
    return nn.map_variables(function, "params", pack, unpack, mutable=is_mutable)(module)


def store_missing(module: nn.Module) -> None:
    """After `init`, create the state that layers could not create inside their lifts."""
    if not module.is_mutable_collection(COLLECTION) or not module.variables.get("params"):
        return
    state = crossbars(module.variables, module.make_rng("params"), required=False)
    for name, tree in with_crossbars(module.variables, state).get(COLLECTION, {}).items():
        module.put_variable(COLLECTION, name, tree)
