"""The gradient of an analog parameter, kept as the rows that a pulsed update needs."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.traces.guard import Guard, naming
from jaxanalog._src.traces.layer_inputs import to_device
from jaxanalog._src.traces.row_batches import Rows, dense
from jaxanalog._src.traces.seal import Seal

_REMEDY = (
    "a Trace allows no arithmetic; use ja.traces.join, scale or clip_by_global_norm,"
    " or put ja.optim.to_dense() before a digital optimizer"
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trace(metaclass=naming(_REMEDY)):  # type: ignore[metaclass]
    """The inputs and errors of every use of one analog parameter. `ja.grad` returns these.

    A trace is an immutable pytree with a private layout. It passes through jit, scan and vmap,
    and refuses arithmetic.

    >>> trace = Trace.from_rows(jnp.ones((8, 3)), jnp.ones((8, 2)))
    >>> trace.join(trace).scale(0.5)
    Trace(shape=(3, 2), rows=16)
    """

    _guard: Guard  # Mapped over the arrays, `g + g` would give four times the gradient.
    _seal: Seal
    _sealed: Rows
    _digital: Array | None
    _box: Any = dataclasses.field(metadata={"static": True})
    _spec: meshes.Spec = dataclasses.field(metadata={"static": True})

    __array_priority__ = 1000
    __array_ufunc__ = None

    @classmethod
    def from_rows(
        cls,
        x: ArrayLike,
        d: ArrayLike,
        *,
        max_inputs: int | None = None,
        max_outputs: int | None = None,
    ) -> "Trace":
        """Return the trace of `x[rows, n_in]` and `d[rows, n_out]`, on tiles of this size."""
        x, d = (jnp.asarray(a, jnp.result_type(a, jnp.float32)) for a in (x, d))
        if x.ndim != 2 or d.ndim != 2 or len(x) != len(d):
            raise ValueError(
                f"x has shape {x.shape} and d {d.shape}; use [rows, n_in] and [rows, n_out]"
            )
        limits = {"max_inputs": max_inputs, "max_outputs": max_outputs}
        for name, limit in limits.items():
            if limit is not None:
                checks.integer(name, limit, at_least=1)
        layout = Layout.of((x.shape[1], d.shape[1]), 1, max_inputs, max_outputs)
        return make_trace(Rows.of(x[:, None], d, None, layout))

    @property
    def _rows(self) -> Rows:
        return self._seal.opened(self._sealed, _REMEDY)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the gradient."""
        return self._sealed.shape

    @property
    def n_rows(self) -> int:
        """The number of rows held for the parameter, with those of branches not taken."""
        return self._sealed.count

    @property
    def is_empty(self) -> bool:
        """Whether the trace holds nothing, as for a parameter that the loss does not use."""
        return not self.n_rows and self._digital is None

    def dense(self) -> Array:
        """Return the ordinary gradient."""
        rows = to_device(self._rows)
        spec = ((),) * (len(self.shape) - len(self._spec)) + self._spec
        gradient = meshes.automatic(
            lambda rows: dense(rows.x, rows.d, rows.mask, rows.layout, lax.Precision.HIGHEST),
            rows,
            placing=meshes.beside(self.shape, spec),
            is_needed=any(spec),
        )
        return gradient if self._digital is None else gradient + self._digital

    def emptied(self) -> "Trace":
        """Return a trace of the same parameter that holds nothing."""
        rows = no_rows(self._sealed.layout, self._sealed.stack)
        return make_trace(rows, None, self._box, self._spec)

    def join(self, other: "Trace") -> "Trace":
        """Return a trace with the rows of both, whose gradient is the sum."""
        checks.instance("other", other, kind=Trace, example="the Trace of the same parameter")
        rows = self._rows.join(other._rows)
        digital = [part for part in (self._digital, other._digital) if part is not None]
        total = sum(digital[1:], digital[0]) if digital else None
        return make_trace(rows, total, self._box, self._spec)

    def join_stacked(self) -> "Trace":
        """Join along the leading axis, which `lax.scan` or `jax.vmap` over `ja.grad` adds."""
        if not self._sealed.stack:
            raise ValueError(f"{self!r} has no stacked axis; use join for separate traces")
        digital = None if self._digital is None else self._digital.sum(0)
        return make_trace(self._rows.merge(0), digital, self._box, self._spec)

    def scale(self, factor: ArrayLike) -> "Trace":
        """Return the trace with its errors, and so its gradient, multiplied by a scalar."""
        if jnp.ndim(factor):
            raise ValueError(f"factor is {checks.describe(jnp.asarray(factor))}; use a scalar")
        rows = self._rows
        d, digital = jax.tree.map(
            lambda a: a * jnp.asarray(factor, a.dtype), (to_device(rows.d), self._digital)
        )
        return make_trace(dataclasses.replace(rows, d=d), digital, self._box, self._spec)

    def clip(self, max_norm: ArrayLike) -> "Trace":
        """Return the trace scaled down so that its gradient's L2 norm is at most `max_norm`."""
        return self.scale(shrinkage(jnp.linalg.norm(self.dense().ravel()), max_norm))

    def __repr__(self) -> str:
        if not hasattr(self._sealed.real, "shape"):  # jax.tree.map can put anything in the leaves.
            return "Trace(...)"
        digital = "" if self._digital is None else ", with a digital part"
        content = "empty" if self.is_empty else f"rows={self.n_rows}{digital}"
        return f"Trace(shape={self.shape}, {content})"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_REMEDY)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __matmul__ = __rmatmul__ = __pow__ = __rpow__ = _refuse
    __neg__ = __abs__ = __array__ = _refuse


def make_trace(
    rows: Rows, digital: Array | None = None, box: Any = None, spec: meshes.Spec = ()
) -> Trace:
    """Return a trace. `box` is what held the parameter's array, and `spec` how that was split."""
    guard = Guard.of(_REMEDY, rows.stack)
    return Trace(guard, Seal.of(rows), rows, digital, box, spec if any(spec) else ())


def no_rows(layout: Layout, stack: tuple[int, ...] = ()) -> Rows:
    """Return zero rows."""
    x = jnp.zeros((*stack, 0, layout.groups, layout.n_in), jnp.float32)
    return Rows.of(x, jnp.zeros((*stack, 0, layout.n_out), jnp.float32), None, layout)


def shrinkage(norm: Array, max_norm: ArrayLike) -> Array:
    """Return the factor that brings `norm` down to `max_norm`, or NaN if it is not finite."""
    if not checks.is_traced(max_norm):
        max_norm = checks.bound("max_norm", max_norm) or jnp.inf
    factor = jnp.where(norm > max_norm, max_norm / norm, 1)
    return jnp.where(jnp.isfinite(norm) & (jnp.asarray(max_norm) > 0), factor, jnp.nan)


def is_trace(node: Any) -> bool:
    """Return whether a node of a pytree is a trace."""
    return isinstance(node, Trace)
