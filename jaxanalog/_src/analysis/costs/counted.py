"""Running a function, and collecting what its tiles report."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn
from jax.interpreters.partial_eval import dce_jaxpr

from jaxanalog._src.analysis.costs import layer_hardware
from jaxanalog._src.analysis.costs.event_counts import DIGITAL, Counts, frozen
from jaxanalog._src.base import checks
from jaxanalog._src.base.jax import taps, tracing_modes
from jaxanalog._src.model.conversion.operation_counts import digital_products
from jaxanalog._src.model.programming import Crossbars
from jaxanalog._src.read.cost_events import STRANGER, Report


def counted(function: Callable[..., Any]) -> Callable[..., tuple[Any, Counts]]:
    """Return a compiled function that gives `function`'s result, and the `Counts` of that call.

    It can be a forward pass or a whole training step, with any loops, maps and branches. Work whose
    result is not used is not counted, such as the first layer's backward read. Under pmap or
    `shard_map`, count within each replica.

    Args:
        function: Its first argument is the model: an NNX module, Linen's variables, parameters or
            `TrainState`, tiles, or an `AnalogMatrix`. NNX objects change in place, as in `nnx.jit`.
            Arguments other than those, arrays and floats must be hashable.
    """
    checks.instance("function", function, kind=Callable, example="a function of the model")  # type: ignore[arg-type]
    compiled = jax.jit(functools.partial(_run, function), static_argnums=0)

    def call(model: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Counts]:
        leaves, structure = jax.tree.flatten((model, args, kwargs), is_leaf=_is_object)
        objects = tuple(filter(_is_object, leaves))
        graph, state = _nnx().split(objects) if objects else (None, None)
        rest = tuple(_OBJECT if _is_object(a) else _ARRAY if _is_array(a) else a for a in leaves)
        arrays = list(filter(_is_array, leaves))
        (result, state), counts = compiled(_Frame(structure, rest, graph), state, arrays)
        if objects:
            _nnx().update(objects, state)
        return result, counts

    return call


_OBJECT, _ARRAY = object(), object()


class _Frame(NamedTuple):
    """What is static in the arguments."""

    structure: Any
    leaves: tuple
    graph: Any

    def filled(self, state: Any, arrays: list[Any]) -> tuple[tuple, tuple]:
        """Return the arguments, and the NNX objects among them."""
        objects = () if self.graph is None else _nnx().merge(self.graph, state, copy=True)
        supplies = {_OBJECT: iter(objects), _ARRAY: iter(arrays)}
        leaves = [next(supplies[a]) if a in supplies else a for a in self.leaves]
        return jax.tree.unflatten(self.structure, leaves), objects


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def _is_object(node: Any) -> bool:
    return _nnx() is not None and isinstance(node, _nnx().Pytree)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, float) or (hasattr(leaf, "dtype") and not _is_object(leaf))


def _run(function: Callable[..., Any], frame: _Frame, state: Any, arrays: list[Any]) -> tuple:
    def pure() -> tuple:
        (model, args, kwargs), objects = frame.filled(state, arrays)
        with layer_hardware.labelled(model) as own, tracing_modes.counting(True):
            result = function(own, *args, **kwargs)
        return layer_hardware.unlabelled(result), _nnx().state(objects) if objects else None

    program, shapes = jax.make_jaxpr(pure, return_shape=True)()
    jaxpr = program.jaxpr.replace(constvars=[], invars=program.jaxpr.constvars)
    jaxpr, _ = dce_jaxpr(jaxpr, True, instantiate=True)
    reports: list[Any] = [*dict.fromkeys(taps.names(jaxpr))]
    start: dict[Any, Array] = {report: jnp.zeros((2, len(report.names))) for report in reports}
    has_products = any(map(digital_products, jaxpr.eqns))

    def record(sums: tuple, source: Report | JaxprEqn, *seen: Array) -> tuple:
        events, products = sums
        if isinstance(source, Report):
            return events | {source: _added(events[source], seen[1])}, products
        count = digital_products(source)
        return events, _added(products, float(count)) if count else products

    results, (sums, products) = taps.followed(record, (start, jnp.zeros(2)), jaxpr, program.consts)
    counts = _collected(sums, layer_hardware.crossbars(frame.filled(state, arrays)[0][0]))
    if has_products:
        counts += Counts({DIGITAL: {"multiply_adds": products[0]}}, ())
    return jax.tree.unflatten(jax.tree.structure(shapes), results), counts


def _added(tally: Array, value: Any) -> Array:
    """Return a sum and what it has lost to rounding, as in Kahan's summation."""
    value = value + tally[1]
    total = tally[0] + value
    return jnp.stack([total, value - (total - tally[0])])


def _collected(sums: dict[Report, Array], crossbars: Crossbars) -> Counts:
    total = Counts({}, frozen({path: layer_hardware.sizes(c, ()) for path, c in crossbars.items()}))
    for report, values in sums.items():
        # An optimizer's paths can start with the collection, and a lone tile's with its container.
        paths = (report.path, report.path.partition("/")[2], *[""] * bool(report.arrays))
        path = next((path for path in paths if path in crossbars), None)
        if path is None or report.path == STRANGER:
            layer = "an analog layer" if report.path in ("", STRANGER) else repr(report.path)
            raise ValueError(
                f"function uses {layer}, which is not in its first argument; pass the whole model"
                " there, or a list of its tiles or matrices, and do not close over it"
            )
        sizes = frozen({path: layer_hardware.sizes(crossbars[path], report.arrays)})
        total += Counts({path: dict(zip(report.names, values[0], strict=True))}, sizes)
    return total
