"""Drawing and writing the devices of a kernel that is split over a mesh.

Tiles are written independently. So each shard runs the whole update on its own tiles, and needs
nothing from the others.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxanalog._src.base import checks, prng
from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.jax.meshes import Spec, partition
from jaxanalog._src.base.layout import Layout
from jaxanalog._src.traces.row_batches import Rows
from jaxanalog._src.write.optim.algorithms.rule import Hidden


def made_beside(path: str, w: Array, spec: Spec, make: Callable[..., Any], *arguments: Any) -> Any:
    """Return `make(*arguments)`. Arrays of a kernel's shape come into being split as it is."""
    sharding = None if checks.is_traced(w) else getattr(w, "sharding", None)
    if not any(spec) and isinstance(sharding, NamedSharding) and not sharding.is_fully_replicated:
        spec = meshes.as_spec(sharding.spec, w.ndim)
        warnings.warn(
            f"{path} is sharded, but not annotated, so each update may gather it; give its"
            " kernel_init Flax's with_partitioning, or use a mesh of Explicit axes",
            stacklevel=1,
        )
    if not any(spec):
        return make(*arguments)
    placing = meshes.beside(w.shape, spec)

    @jax.jit
    def run(w: Array, *arguments: Any) -> Any:
        mesh = meshes.mesh_of(w)
        made = meshes.automatic(lambda _, *rest: make(*rest), w, *arguments, placing=placing)
        return jax.tree.map(lambda a: meshes.placed(a, placing(a.shape), mesh), made)

    if isinstance(sharding, NamedSharding):
        shapes = run.eval_shape(w, *arguments)
        places = jax.tree.map(lambda a: sharding.update(spec=partition(placing(a.shape))), shapes)
        return jax.jit(run, out_shardings=places)(w, *arguments)
    return run(w, *arguments)


def over_shards(path: str, spec: Spec, update: Callable[..., tuple]) -> Callable[..., tuple]:
    """Return `update(seed, rows, hidden, w, change, scale, rate)` for a layer that is split."""

    def whole(seed: Array, rows: Rows, hidden: Hidden, w: Array, *rest: Any) -> tuple:
        own, part = _aligned(path, spec[len(spec) - w.ndim :], rows.layout, meshes.mesh_of(w))
        if not any(own):
            return update(seed, meshes.replicated(rows), hidden, w, *rest)
        return _split(update, own, part, seed, rows, hidden, w, *rest)

    return whole


def _aligned(path: str, spec: Spec, layout: Layout, mesh: Any) -> tuple[Spec, Layout]:
    """Return as much of a spec as leaves the tiles whole, and the layout of one shard."""

    def shard(spec: Spec) -> Layout | None:
        return layout.shard(tuple(math.prod(mesh.shape[n] for n in names) for names in spec))

    kept: list[tuple[str, ...]] = [()] * len(spec)
    part = layout
    for axis, names in enumerate(spec):
        if smaller := shard((*kept[:axis], names, *kept[axis + 1 :])):
            kept[axis], part = names, smaller
        else:
            warnings.warn(
                f"axis {axis} of {path} is split over {names} within its {len(layout.inputs.sizes)}"
                f" x {layout.groups * len(layout.outputs.sizes)} tiles, so each update gathers it;"
                " choose max_inputs or max_outputs so that each device holds as many whole tiles",
                stacklevel=1,
            )
    return tuple(kept), part


def _split(
    update: Callable[..., tuple],
    spec: Spec,
    part: Layout,
    seed: Array,
    rows: Rows,
    hidden: Hidden,
    w: Array,
    change: Array | None,
    scale: Array | None,
    rate: Array,
) -> tuple:
    mesh, layout, x = meshes.mesh_of(w), rows.layout, rows.x
    (inputs, outputs), axes = layout.lines_of(spec), tuple(n for names in spec for n in names)
    groups = outputs if layout.groups > 1 else ()
    if groups:  # Shards that share a group each need its inputs.
        x = jnp.repeat(x, layout.outputs.shape[0] // part.outputs.shape[0], 1)
    numbers = jnp.arange(math.prod(mesh.shape[name] for name in axes))
    lines = {"number": numbers, "x": x, "d": rows.d, "real": rows.real, "scale": scale}
    specs = [(axes,), ((), groups, inputs), ((), outputs), (), (inputs, outputs)]
    given = {k: (a, s) for (k, a), s in zip(lines.items(), specs, strict=True) if a is not None}

    def shard(seed: Array, rate: Array, lines: dict[str, Array], *arrays: Any) -> tuple:
        (hidden, w, change, mask), number = arrays, lines["number"][0]
        own = dataclasses.replace(Rows.of(lines["x"], lines["d"], mask, part), real=lines["real"])
        shared = {name: a for name, a in hidden.state.items() if name == "periphery"}
        varied = {name: a + jnp.uint32(number) for name, a in shared.items()}
        start = Hidden(hidden.fixed, hidden.state | varied)
        seed = prng.fork(seed, "shard", number)
        w, state, counts = update(seed, own, start, w, change, lines.get("scale"), rate)
        # Counters are not split. They agree, unless some tiles had nothing to write.
        agreed = jax.tree.map(lambda a: a if a.ndim == w.ndim else lax.pmax(a, axes), state)
        return w, agreed | shared, counts

    def specs_of(tree: Any) -> Any:
        return jax.tree.map(lambda a: partition(spec if a.ndim == w.ndim else ()), tree)

    arrays, same = (hidden, w, change, rows.mask), PartitionSpec()
    mapped = functools.partial(jax.shard_map, mesh=mesh, axis_names=set(axes), check_vma=False)
    return mapped(
        shard,
        in_specs=(same, same, {k: partition(s) for k, (_, s) in given.items()}, *specs_of(arrays)),
        out_specs=(partition(spec), specs_of(hidden.state), partition(spec)),
    )(seed, rate, {k: meshes.moved(a, s, mesh) for k, (a, s) in given.items()}, *arrays)
