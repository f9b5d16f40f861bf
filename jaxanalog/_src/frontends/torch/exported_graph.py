"""Exporting one call of a module as a graph of ATen operations, and running that graph in JAX."""

import functools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import fx

from jaxanalog._src.base.arrays import PyTree
from jaxanalog._src.frontends.torch import tensors
from jaxanalog._src.frontends.torch.aten_arrays import ARITHMETIC, ARRAYS, Operation
from jaxanalog._src.frontends.torch.aten_layers import LAYERS

OPERATIONS = ARITHMETIC | ARRAYS | LAYERS
"""The JAX function of each ATen operation, by its name without the overload."""
_KEPT_WHOLE = ("linear", "scaled_dot_product_attention", "silu", "mv", "dot", "detach")
"""Operations that PyTorch would take apart, and so hide a weight product or attention."""
_ACCUMULATING = ("sum", "prod", "cumsum")
"""Operations that work in the type of their result."""
_PREFIX = "module."
_DATA_DEPENDENT = (
    "module has Python control flow, or a shape, that depends on the data; write it with"
    " torch.where or torch.cond, so that torch.export can trace it"
)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """A module that takes and returns flat tuples of tensors, as export likes best."""

    def __init__(self, module: torch.nn.Module, call: Callable[..., object]) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, *inputs: torch.Tensor) -> object:
        return self._call(self.module, inputs)


def _name(node: fx.Node) -> str:
    """Return an operation's name, such as "add" for `aten.add.Tensor`."""
    return str(node.target).removeprefix("aten.").partition(".")[0]


def _is_assertion(node: fx.Node) -> bool:
    return _name(node).startswith(("_assert", "sym_constrain"))


def _operands(node: fx.Node) -> tuple[PyTree, ...]:
    """Return a node's arguments. Keys and values that several heads share are there only once."""
    if _name(node) != "scaled_dot_product_attention":
        return tuple(node.args)
    query, key, value, *rest = node.args
    shared = [_before_repeating(key), _before_repeating(value)]
    return (query, *shared, *rest) if all(shared) else tuple(node.args)


def _before_repeating(node: fx.Node) -> fx.Node | None:
    """Return the array `[batch, heads, tokens, size]` whose heads a node repeats, if it does."""
    repeated, names = node, []
    while (
        _name(node) in ("view", "clone", "alias", "expand", "unsqueeze")
        and "unsqueeze" not in names
    ):
        names.append(_name(node))
        last, node = node, node.all_input_nodes[0]
    if [name for name in names if name not in ("clone", "alias")] != [
        "view",
        "expand",
        "unsqueeze",
    ]:
        return None
    old, new = (tuple(one.meta["val"].shape) for one in (node, repeated))
    return (
        node
        if last.args[1] == 2 and (len(old), old[0], *old[2:]) == (4, new[0], *new[2:])
        else None
    )


class Graph:
    """One call of a module, for inputs of fixed shapes.

    Args:
        module: The module.
        call: `call(module, tensors)` runs it, and returns any results.
        inputs: The shapes and types of those tensors.
        operations: The JAX function of each operation.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        call: Callable[[torch.nn.Module, Sequence[torch.Tensor]], object],
        inputs: Sequence[jax.ShapeDtypeStruct],
        operations: Mapping[str, Operation],
    ) -> None:
        def flat(module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> object:
            leaves, self._results = jax.tree.flatten(tensors.as_pytree(call(module, inputs)))
            return tuple(leaves)

        device = next(module.parameters(), torch.zeros(())).device
        examples = (
            torch.zeros(a.shape, dtype=tensors.torch_type(a.dtype), device=device) for a in inputs
        )
        self._program = _exported(_Flat(module, flat), tuple(examples))
        self._operations = operations
        self._refuse_unknown()

    def _refuse_unknown(self) -> None:
        for spec in self._program.graph_signature.output_specs:
            if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):
                raise ValueError(
                    f"module changes {str(spec.target).removeprefix(_PREFIX)} as it runs, which a"
                    " JAX function cannot; pass that state in as an argument, and return it"
                )
        graphs = (
            m.graph for m in self._program.graph_module.modules() if isinstance(m, fx.GraphModule)
        )
        missing = {
            str(node.target)
            for graph in graphs
            for node in graph.nodes
            if node.op == "call_function" and not _is_assertion(node)
            if node.target is not operator.getitem
            and _name(node) not in (*self._operations, "cond")
        }
        if any("sym_size" in name or "_local_scalar_dense" in name for name in missing):
            raise ValueError(_DATA_DEPENDENT)
        if missing:
            raise ValueError(
                f"module uses {', '.join(sorted(missing))}, for which ja.torch has no JAX function;"
                " replace that part of the module, or leave it outside"
            )

    def __call__(self, state: Callable[[str], Array | None], inputs: Sequence[Array]) -> PyTree:
        """Return the call's results. `state(name)` is a stored array, or None for a constant."""
        program, supply = self._program, iter(inputs)
        stored = {**program.state_dict, **program.constants}

        def value(kind: str, target: str) -> Array:
            if kind == "USER_INPUT":
                return next(supply)
            array = state(target.removeprefix(_PREFIX))
            return tensors.as_array(stored[target]) if array is None else array

        signature = program.graph_signature
        values = [value(spec.kind.name, str(spec.target)) for spec in signature.input_specs]
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            results = self._run(program.graph_module, *values)
        pairs = zip(signature.output_specs, results, strict=True)
        return jax.tree.unflatten(
            self._results, [a for s, a in pairs if s.kind.name == "USER_OUTPUT"]
        )

    def _run(self, graph: fx.GraphModule, *inputs: Array) -> PyTree:
        values: dict[fx.Node, PyTree] = {}
        supply = iter(inputs)
        for node in graph.graph.nodes:
            args, kwargs = fx.node.map_arg((_operands(node), node.kwargs), values.get)
            if node.op == "placeholder":
                values[node] = next(supply)
            elif node.op == "get_attr":
                values[node] = functools.partial(self._run, getattr(graph, node.target))
            elif node.op == "output":
                return list(args[0])
            elif not _is_assertion(node):
                values[node] = self._result(node, list(args), kwargs)
        raise AssertionError("an exported graph ends with its output")

    def _result(self, node: fx.Node, args: list[PyTree], kwargs: Mapping[str, PyTree]) -> PyTree:
        """Return an operation's result, in the types and shapes that PyTorch gives it."""
        name, wanted = _name(node), node.meta["val"]
        if node.target is operator.getitem:
            if args[1] >= len(args[0]):
                raise ValueError(
                    f"module uses result {args[1]} of {node.all_input_nodes[0].target}, for which"
                    " ja.torch has no JAX function; replace that part of the module"
                )
            result = args[0][args[1]]
        elif name == "cond":
            result = lax.cond(jnp.reshape(args[0], ()), args[1], args[2], *args[3])
        else:
            if name in _ACCUMULATING or (name in ARITHMETIC and wanted.is_floating_point()):
                dtype = tensors.jax_type(wanted.dtype)
                args = [a.astype(dtype) if isinstance(a, Array) else a for a in args]
            elif name == "as_strided":
                args[0] = _as_stored(args[0], node.all_input_nodes[0].meta["val"])
            try:
                result = self._operations[name](*args, **kwargs)
            except TypeError as error:
                if error.__traceback__ and error.__traceback__.tb_next:
                    raise
                raise ValueError(  # The function is for another of the operation's overloads.
                    f"module uses {node.target}, for which ja.torch has no JAX function; replace"
                    " that part of the module"
                ) from error
        if not isinstance(wanted, torch.Tensor):
            return result
        result = jnp.asarray(result, tensors.jax_type(wanted.dtype))
        assert result.shape == tuple(wanted.shape), f"{node.target} gave the shape {result.shape}"
        return result


def _as_stored(array: Array, tensor: torch.Tensor) -> Array:
    """Return an array with its axes in the order in which PyTorch stores them."""
    order = np.argsort(tensor.stride())[::-1].tolist()
    if tensor.storage_offset() or not tensor.permute(order).is_contiguous():
        raise ValueError(
            "module uses aten.as_strided on a part of a tensor; call contiguous() first"
        )
    return array.transpose(order)


def _exported(
    module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]
) -> torch.export.ExportedProgram:
    """Return a module's program in core operations, without any that work in place."""
    table = torch.export.default_decompositions()
    for name in _KEPT_WHOLE:
        table.pop(getattr(torch.ops.aten, name).default, None)
    try:
        # Without gradients, some layers take fused paths that have no core operations.
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore", FutureWarning)  # They are about PyTorch's own code.
            return torch.export.export(module, inputs, strict=False).run_decompositions(table)
    except RuntimeError as error:
        if "DataDependent" not in type(error).__name__:
            raise
        raise ValueError(_DATA_DEPENDENT) from error
