"""Finding a Linen model's layers, which exist only while it runs."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import linen as nn
from flax import traverse_util

from jaxanalog._src.base import checks
from jaxanalog._src.frontends.linen.analog_subclass import Plan, following
from jaxanalog._src.frontends.linen.intercept import Interception, Novel
from jaxanalog._src.frontends.linen.layer_kinds import (
    USES,
    changes_its_kernel,
    refuse_hooks,
    twin_of,
)
from jaxanalog._src.frontends.linen.linen_crossbars import check_variables, unfrozen
from jaxanalog._src.frontends.linen.linen_layers import LAYERS
from jaxanalog._src.model.conversion import operation_counts
from jaxanalog._src.model.conversion.subclasses import OWN_PRODUCT, REWRITTEN, UNKNOWN
from jaxanalog._src.model.conversion.tile_rules import Candidate, join, outer_paths
from jaxanalog._src.read.layers.geometry import Geometry
from jaxanalog._src.traces.paths import content

_PROBE = "jaxanalog"
_LOOKUP = "a lookup is no product. For a tied head, use a ja.linen.AnalogDense in place of attend"
_UNREACHED = "the example does not reach it; pass the method= and the arguments that do"
NORMS = (nn.BatchNorm, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.InstanceNorm)


def check_model(model: Any) -> None:
    """Refuse what is not a Linen module."""
    checks.instance("model", model, kind=nn.Module, example="the module, and then its variables")


def applying(model: nn.Module, *streams: str) -> Callable[[Any, tuple, dict[str, Any]], None]:
    """Return what traces `model.apply`, with keys for any streams that it draws from."""

    def apply(variables: Any, args: tuple, options: dict[str, Any]) -> None:
        given = options.get("rngs", {})
        rngs = dict.fromkeys(("params", *streams), jax.random.key(0))
        rngs |= given if isinstance(given, Mapping) else {}
        mutable = [name for name in variables if name not in ("params", "analog")]
        options = {"mutable": mutable} | options | {"rngs": rngs}
        model.apply(variables, *args, **options)

    return apply


def arrays(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arrays of a collection by path."""
    flat = traverse_util.flatten_dict(unfrozen(tree), sep="/")
    return {path: leaves[0] for path, value in flat.items() if (leaves := jax.tree.leaves(value))}


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Return whether a parameter is a weight matrix."""
    return sum(size > 1 for size in shape) > 1 and name not in ("bias", "scale")


class Survey(Interception):
    """What one digital call shows of a model.

    Attributes:
        kinds: Each module's class, by path.
        shapes: Each parameter's shape, without the axes of stacked layers.
        layers: The geometry of each layer that has a product, or why it cannot be analog.
        lifted: For those inside a lifted transformation, whether its steps share their kernel.
    """

    def __init__(self, model: nn.Module, variables: Any, args: tuple, options: Any) -> None:
        check_model(model)
        check_variables(variables)
        if not args and not options:
            raise TypeError(
                "example_args is empty, but a Linen model has layers only while it runs; add the"
                " arguments of model.apply after the variables"
            )
        model = following(model, Plan())
        super().__init__(type(model), (), Novel())
        self.kinds: dict[str, type] = {"": type(model)}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.layers: dict[str, Geometry | Exception] = {}
        self.lifted: dict[str, bool] = {}
        self._rewritten: set[str] = set()
        self.stored = arrays(variables["params"])
        with self.active():
            sites = operation_counts.count(
                applying(model, _PROBE), variables, args, dict(options)
            ).sites
        for path, times, _ in sites:
            if path in self.lifted:
                kernel = join(path, "kernel")
                self.lifted[path] |= (
                    times * math.prod(self.shapes[kernel]) > self.stored[kernel].size
                )

    def on_layer(self, path: str, layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Record a layer, and run it digitally."""
        try:
            refuse_hooks(layer)
            self.layers[path] = USES[twin_of(type(layer))](layer, *args, **kwargs).geometry
        except (TypeError, ValueError) as error:
            self.layers[path] = error
        if not layer.has_variable("params", "kernel"):
            raise ValueError(f"variables lacks {join(path, 'kernel')}; pass those of this model")
        if changes_its_kernel(type(layer)):
            self._rewritten.add(path)
        if not layer.has_rng(_PROBE):
            self.lifted[path] = False
        y = super().on_layer(path, layer, args, kwargs)
        return operation_counts.mark(
            path, 1, y, content(layer.get_variable("params", "kernel")).sum()
        )

    def on_module(self, path: str, module: Any) -> None:
        """Record a module's class and its own parameters."""
        self.kinds[path] = type(module)
        if isinstance(module, nn.WeightNorm | nn.SpectralNorm):
            inner = f"{self._path(module.layer_instance)}/"
            self._rewritten |= {layer for layer in self.layers if f"{layer}/".startswith(inner)}
        for name, value in module.variables.get("params", {}).items():
            if not isinstance(value, Mapping) and (array := content(value)) is not None:
                self.shapes[join(path, name)] = jax.numpy.shape(array)

    @property
    def has_analog_classes(self) -> bool:
        """Whether the model's own code makes analog layers."""
        return any(issubclass(kind, LAYERS) for kind in self.kinds.values())

    def candidates(self) -> list[Candidate]:
        """Return the layers, and then the other weight matrices."""

        def candidate(path: str, obstacle: str | None) -> Candidate:
            outers = dict.fromkeys([*outer_paths(path), ""])
            return Candidate(
                (path,), tuple(self.kinds[p] for p in outers if p in self.kinds), obstacle
            )

        found = [
            candidate(path, REWRITTEN if path in self._rewritten else None) for path in self.layers
        ]
        for path, array in self.stored.items():
            owner, _, name = path.rpartition("/")
            kind, shape = self.kinds.get(owner), self.shapes.get(path, jax.numpy.shape(array))
            if not is_matrix(name, shape) or (owner in self.layers and name == "kernel"):
                continue
            if kind is None:
                found.append(candidate(owner if name == "kernel" else path, _UNREACHED))
            elif issubclass(kind, nn.Embed):
                found.append(candidate(owner, _LOOKUP))
            elif twin_of(kind) and name == "kernel":
                found.append(candidate(owner, OWN_PRODUCT))
            else:
                found.append(candidate(path, UNKNOWN))
        return found
