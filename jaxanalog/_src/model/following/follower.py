"""The interpreter that follows parameters through a traced program, up to their products."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from jaxanalog._src.base.arrays import map_arrays
from jaxanalog._src.base.jax import jaxprs
from jaxanalog._src.base.jax.interpreter import Evaluator, Rule, StandIn, Value, as_arrays
from jaxanalog._src.base.jax.jaxprs import Call, Nested, Scan, type_of
from jaxanalog._src.model.following import own_derivatives
from jaxanalog._src.model.following.product_sites import Site
from jaxanalog._src.model.following.weight_views import View
from jaxanalog._src.read import tracing_modes
from jaxanalog._src.read.crossbar import Crossbar

S = TypeVar("S")

_PRODUCTS = ("dot_general", "conv_general_dilated")
_IDENTITIES = ("copy", "device_put", "name", "pvary", "reshard", "sharding_constraint")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Followed(StandIn):
    """An array that is a view of a parameter.

    Attributes:
        value: The digital array, or None while it is still the crossbar's whole kernel.
        crossbar: The tiles of the layer that the view is of, or None if it has none yet.
        path: The parameter's path.
        view: Which of the parameter's entries the array holds.
    """

    value: Array | None
    crossbar: Crossbar | None
    path: str = dataclasses.field(metadata={"static": True})
    view: View = dataclasses.field(metadata={"static": True})

    def array(self) -> Array:
        if self.value is not None:
            return self.value
        assert self.crossbar is not None
        return twins_kernel(self.crossbar).reshape(self.view.shape)

    @property
    def may_be_stack(self) -> bool:
        """Whether the first axis of the view's source can run through stacked layers."""
        return self.crossbar is None or len(self.view.source) > len(self.crossbar.placement.shape)

    def with_layers(self, pick: Callable[[Array], Array], view: View) -> "Followed":
        """Return the stand-in with another view, of the stacked layers that `pick` takes."""
        crossbar = self.crossbar and map_arrays(pick, self.crossbar)
        return dataclasses.replace(self, crossbar=crossbar, view=view)


def twins_kernel(crossbar: Crossbar) -> Array:
    """Return the kernel that digital uses see, such as the lookups of a tied embedding."""
    return (
        crossbar.over_stack(Crossbar.folded)[0] if crossbar.has_learned_arrays else crossbar.kernel
    )


def _new_view(eqn: JaxprEqn, view: View) -> View | None:
    """Return the view that an equation with one operand makes, or None if its result is no view."""
    params, result = eqn.params, type_of(eqn.outvars[0])
    match eqn.primitive.name:
        case "transpose":
            return view.transposed(params["permutation"])
        case "reshape" | "squeeze":
            order = params["dimensions"] if eqn.primitive is lax.reshape_p else None
            return (view if order is None else view.transposed(order)).reshaped(result.shape)
        case "broadcast_in_dim":
            return view.broadcast(result.shape, params["broadcast_dimensions"])
        case "rev":
            steps = (-1 if axis in params["dimensions"] else 1 for axis in range(result.ndim))
            return view.sliced([slice(None, None, step) for step in steps])
        case "slice":
            strides = params["strides"] or [1] * result.ndim
            ends = params["start_indices"], params["limit_indices"]
            return view.sliced(list(map(slice, *ends, strides)))
    return view if jnp.issubdtype(result.dtype, jnp.floating) else None


def _on_one_layer(weight: Followed) -> Followed:
    """Return a stand-in with only that layer of a stack in which its whole view lies, if any."""
    while weight.may_be_stack and (weight.crossbar or len(weight.view.source) > 2):
        if (found := weight.view.with_axis(0).by_layer(0)) is None:
            break
        weight = weight.with_layers(_taking(found[0], keeps_axis=False), found[1])
    return weight


def _taking(layers: np.ndarray, keeps_axis: bool = True) -> Callable[[Array], Array]:
    """Return a function that takes these layers of a stack, by a slice if they are in a row."""
    first, count = int(layers[0]), len(layers)
    if not keeps_axis:
        return lambda a: lax.index_in_dim(a, first, keepdims=False)
    if np.array_equal(layers, np.arange(first, first + count)):
        return lambda a: a if count == len(a) else lax.slice_in_dim(a, first, first + count)
    return lambda a: a[layers]


class Follower(Evaluator[S]):
    """An evaluator that hands each product with a `Followed` operand to `product`.

    A parameter is followed through transposes, reshapes, casts and slices, and into calls, branches
    and loops. Any other operation makes an ordinary array of it.
    """

    def __init__(self, state: S) -> None:
        views = ("transpose", "reshape", "squeeze", "broadcast_in_dim", "rev", "slice")
        rules: dict[str, Rule[Value]] = {
            **dict.fromkeys((*views, "convert_element_type", *_IDENTITIES), self._view),
            **dict.fromkeys(_PRODUCTS, self._product),
            "stop_gradient": self._stopped,
            "split": self._split,
            "unstack": self._split,
            "dynamic_slice": self._dynamic_slice,
        }
        super().__init__(rules, state)

    @abc.abstractmethod
    def product(self, weight: Followed, site: Site, x: Array) -> Array | None:
        """Return the result of a product of a weight and `x`, or None to leave it digital."""

    def _product(self, eqn: JaxprEqn, operands: list[Value]) -> list[Array] | None:
        weights = {i: one for i, one in enumerate(operands) if isinstance(one, Followed)}
        if len(weights) == 2:  # Of a learned vector and a matrix, the vector is the input.
            weights = {i: one for i, one in weights.items() if len(one.view.source) > 1}
        if len(weights) != 1:
            return None
        ((side, weight),) = weights.items()
        site = Site.of(eqn, side, weight.view)
        y = self.product(weight, site, as_arrays([operands[1 - side]])[0]) if site else None
        return None if y is None else [y]

    def _viewed(
        self, eqn: JaxprEqn, operands: list[Value], views: Sequence[View | None]
    ) -> list[Value]:
        """Return an equation's results, as these views of its first operand."""
        weight, results = operands[0], self.default(eqn, operands)
        assert isinstance(weight, Followed)
        return [
            value if view is None else dataclasses.replace(weight, value=value, view=view)
            for value, view in zip(as_arrays(results), views, strict=True)
        ]

    def _view(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value] | None:
        if len(operands) != 1 or not isinstance(weight := operands[0], Followed):
            return None
        results = self._viewed(eqn, operands, [_new_view(eqn, weight.view)])
        return _picked(results) if eqn.primitive is lax.slice_p else results

    def _stopped(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value] | None:
        return [lax.stop_gradient(operands[0])] if isinstance(operands[0], Followed) else None

    def _split(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value] | None:
        if not isinstance(weight := operands[0], Followed):
            return None
        axis, views = eqn.params["axis"], []
        ends = np.cumsum([0, *eqn.params.get("sizes", [1] * len(eqn.outvars))])
        for result, start, end in zip(eqn.outvars, ends, ends[1:], strict=False):
            parts = [slice(None)] * len(weight.view.shape)
            parts[axis] = slice(start, end)
            view = weight.view.sliced(parts)
            views.append(view and view.reshaped(type_of(result).shape))
        return _picked(self._viewed(eqn, operands, views))

    def _dynamic_slice(self, eqn: JaxprEqn, operands: list[Value]) -> list[Value] | None:
        """Follow a slice that starts at known places, but for one that picks a stacked layer."""
        if not isinstance(weight := operands[0], Followed):
            return None
        parts, moving = [], []
        for axis, (full, size) in enumerate(
            zip(weight.view.shape, eqn.params["slice_sizes"], strict=True)
        ):
            if isinstance(start := eqn.invars[1 + axis], Literal):
                first = int(np.clip(start.val, 0, full - size))
                parts.append(slice(first, first + size))
            else:
                parts.append(slice(None))
                moving += [axis] * (size < full)
        view = weight.view.sliced(parts)
        if view is None or not moving:
            return _picked(self._viewed(eqn, operands, [view]))
        axis = moving[0]
        is_pick = len(moving) == 1 and eqn.params["slice_sizes"][axis] == 1
        if not (is_pick and weight.may_be_stack and (found := view.by_layer(axis))):
            return None
        index = as_arrays([operands[1 + axis]])[0]

        def pick(a: Array) -> Array:
            return jnp.asarray(
                lax.dynamic_index_in_dim(_taking(found[0])(a), index, keepdims=False)
            )

        (value,) = as_arrays(self.default(eqn, operands))
        layer = weight.with_layers(pick, found[1].with_axis(axis))
        return [dataclasses.replace(layer, value=value)]

    def enters(self, nested: Nested, operands: list[Value]) -> bool:
        if isinstance(nested, jaxprs.ShardMap) or not any(
            isinstance(a, Followed) for a in operands
        ):
            return False
        names = (eqn.primitive.name for eqn in jaxprs.equations_within(nested.eqn))
        return isinstance(nested, jaxprs.Jit) or any(name in _PRODUCTS for name in names)

    def call(self, call: Call, operands: list[Value]) -> Sequence[Value]:
        is_custom = isinstance(call, jaxprs.CustomDerivative) and not tracing_modes.outlining.value
        if not (is_custom and own_derivatives.is_special(call)):
            return super().call(call, operands)
        analog = as_arrays(super().call(call, lax.stop_gradient(operands)))
        return list(own_derivatives.kept(call, as_arrays(operands), analog))

    def scan(self, scan: Scan, operands: list[Value]) -> Sequence[Value]:
        consts, first, xs = scan.split(operands)
        return super().scan(scan, [*consts, *first, *map(_for_each_step, xs)])

    def unknown(self, nested: Nested, operands: list[Value]) -> Sequence[Value]:
        return self.default(nested.eqn, operands)


def _picked(values: list[Value]) -> list[Value]:
    return [_on_one_layer(a) if isinstance(a, Followed) else a for a in values]


def _for_each_step(value: Value) -> Value:
    """Return a scanned operand whose slices are views of one stacked layer each, or its array."""
    if not isinstance(value, Followed):
        return value
    if not (value.may_be_stack and (found := value.view.by_layer(0))):
        return value.array()
    stacked = value.with_layers(_taking(found[0]), found[1])
    return (
        stacked
        if value.value is None and len(found[0]) == value.view.source[0]
        else (dataclasses.replace(stacked, value=value.array()))
    )
