"""Watching for the weight products that a converted model's own code makes.

NNX's `convert` need not see any inputs. So the user's modules, and the modules with a weight that
stayed digital, are watched: each looks at its traced program when it is first called. A product
with an analog layer's kernel is then made on that layer's tiles, and any other is refused.
"""

import contextvars
import functools
import warnings
from collections.abc import Callable, Mapping

import jax
from flax import nnx

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.front_end import Arguments, Keywords
from jaxanalog._src.frontends.nnx import direct_reads, module_graph
from jaxanalog._src.frontends.nnx.class_swaps import become, subclass
from jaxanalog._src.frontends.nnx.nnx_layers import kernel_of, twin_of
from jaxanalog._src.frontends.nnx.nnx_linear import AnalogLayer
from jaxanalog._src.frontends.nnx.variables import AnalogParam
from jaxanalog._src.model.conversion import digital_products
from jaxanalog._src.model.conversion.operation_counts import is_array
from jaxanalog._src.model.conversion.tile_rules import DigitalLayerWarning

Reason = tuple[str, str]
"""The selector of a rule that would keep a weight digital, and why that weight is on no tile."""
Method = Callable[..., object]

_WATCHED = "_watched"
"""The attribute in which a watched module keeps a `Reason` for each weight that it follows."""
_IS_WITHIN = contextvars.ContextVar("is_within_a_watched_call", default=False)
_passed: dict[int, frozenset[str]] = {}
"""The kernels that a call multiplies by itself, by the hash of each call that has been checked."""


def watch(model: PyTree, obstacles: Mapping[str, str]) -> None:
    """Watch the model's analog kernels, and the weights that stayed digital for these obstacles."""
    modules, variables = module_graph.modules_of(model), module_graph.parameters(model)
    reasons = {
        id(variables[path]): (path, why) for path, why in obstacles.items() if path in variables
    }
    excluded = set()
    for path, module in modules.items():
        if twin := twin_of(module):
            kernel = id(kernel_of(module, twin))
            if isinstance(module, AnalogLayer) or path in obstacles:
                reasons.setdefault(kernel, (path, obstacles.get(path, digital_products.UNPLACED)))
            else:
                excluded.add(kernel)

    for module in modules.values():
        followed = {
            path: reasons[id(variable)]
            for path, variable in module_graph.parameters(module).items()
            if id(variable) in reasons.keys() - excluded
        }
        is_library = type(module).__module__.startswith(("flax.", "jaxanalog."))
        is_container = isinstance(module, nnx.Sequential | nnx.List | nnx.Dict)
        has_obstacle = any(selector in obstacles for selector, _ in followed.values())
        if followed and (not is_library or (has_obstacle and not is_container)):
            become(module, _watching(type(module)))
            setattr(module, _WATCHED, nnx.static(tuple(followed.items())))


def unwatch(model: PyTree) -> None:
    """Give each watched module of a model its own class again, in place."""
    for module in module_graph.modules_of(model).values():
        if "_unwatched" in vars(type(module)):
            become(module, vars(type(module))["_unwatched"])
            delattr(module, _WATCHED)


@functools.cache
def _watching(kind: type) -> type:
    """Return a subclass of a module's class, whose public methods check their products."""
    methods = {
        name: _checked(getattr(kind, name))
        for owner in kind.__mro__[: kind.__mro__.index(nnx.Module)]
        for name, value in vars(owner).items()
        if name == "__call__" or not name.startswith("_")
        if callable(value) and hasattr(value, "__get__") and not isinstance(value, staticmethod)
        if callable(getattr(kind, name))
    }

    def reduced(self: nnx.Module, protocol: int) -> tuple[object, ...]:
        return _blank, (kind,), self.__getstate__()

    members = {"__doc__": kind.__doc__, "__reduce_ex__": reduced, "_unwatched": kind}
    return subclass(kind, (kind,), {**methods, **members})


def _blank(kind: type) -> object:
    """Return the empty object that a pickle of a watched module is loaded into."""
    return object.__new__(_watching(kind))


def _checked(method: Method) -> Method:
    """Return a method that checks its products first, unless a watched call around it has."""

    @functools.wraps(method)
    def call(module: nnx.Module, /, *args: PyTree, **kwargs: PyTree) -> object:
        if _IS_WITHIN.get():
            return method(module, *args, **kwargs)
        token = _IS_WITHIN.set(True)
        try:
            direct, failure = _check(method, module, args, kwargs)
            if failure is None:
                return direct_reads.call(method, module, direct, args, kwargs)
        finally:
            _IS_WITHIN.reset(token)
        result = method(module, *args, **kwargs)  # The modules within it check themselves.
        warnings.warn(
            f"{method.__qualname__} cannot be traced ({failure}), so a weight product that it"
            " makes itself would stay digital unnoticed; make it work under nnx.jit",
            DigitalLayerWarning,
            stacklevel=2,
        )
        return result

    return call


def _check(
    method: Method, module: nnx.Module, args: Arguments, kwargs: Keywords
) -> tuple[frozenset[str], str | None]:
    """Return the analog kernels that a call multiplies by itself, and refuse its other products.

    If the call cannot be traced, the second result is the error's name.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    if not any(map(is_array, leaves)):
        return frozenset(), None
    reasons = dict(vars(module).get(_WATCHED, ()))
    kinds = [a.shape if is_array(a) else a if isinstance(a, bool | str) else None for a in leaves]
    try:
        if (signature := hash((method, nnx.graphdef(module), structure, *kinds))) in _passed:
            return _passed[signature], None
        variables = module_graph.parameters(module)
        followed = {path for path in variables if _is_followed(variables[path], reasons.get(path))}
        found = direct_reads.products(method, module, followed, args, kwargs)
    except Exception as error:  # The real call raises it again, unless it only needs values.
        return frozenset(), type(error).__name__
    direct = frozenset(path for path in found if isinstance(variables[path], AnalogParam))
    if direct:
        found = direct_reads.products(method, module, followed, args, kwargs, direct)
    digital_products.refuse_digital(found, reasons)
    _passed[signature] = direct
    return direct, None


def _is_followed(variable: object, reason: Reason | None) -> bool:
    """Return whether a weight is checked. A kernel that has since been made digital is not."""
    if reason is None:
        return False
    return reason[1] != digital_products.UNPLACED or isinstance(variable, AnalogParam)
