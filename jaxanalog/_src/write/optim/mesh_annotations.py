"""Flax's sharding annotations, which say where a kernel lies on a mesh of `Auto` axes."""

import dataclasses
import sys
import warnings
from typing import Any

import jax

from jaxanalog._src.base.jax import meshes
from jaxanalog._src.base.jax.meshes import Spec
from jaxanalog._src.traces.paths import content, is_variable, is_wrapper, with_content


def _wrapper(parameter: Any) -> Any:
    return parameter if is_variable(parameter) else getattr(parameter, "value", None)


def annotation(parameter: Any) -> Spec:
    """Return the names that a parameter gives its axes, after the logical rules in force."""
    box = _wrapper(parameter)
    if is_variable(box):
        names, rules = map(box.get_metadata().get, ("out_sharding", "sharding_rules"))
    else:
        names, rules = getattr(box, "names", None), getattr(box, "rules", None)
    spec = meshes.as_spec(getattr(names, "spec", names) or (), content(parameter).ndim)
    return _resolved(spec, rules or ())


def _active_rules() -> tuple:
    flax = sys.modules.get("flax.core.spmd")  # Where Flax is not in use, it has no rules.
    return tuple(flax.get_logical_axis_rules()) if flax else ()


def _resolved(spec: Spec, rules: Any = ()) -> Spec:
    """Replace each logical name by the axes of its first rule that takes none twice."""
    result, is_open, rules = list(spec), [True] * len(spec), (*rules, *_active_rules())
    for name, axes in rules:
        (new,) = meshes.as_spec([axes], 1)
        taken = {n for i, names in enumerate(result) if not is_open[i] for n in names}
        if (name,) in spec and is_open[i := spec.index((name,))] and taken.isdisjoint(new):
            result[i], is_open[i] = new, False
    ruled = {name for name, _ in rules}
    return tuple(
        () if is_open[i] and ruled & set(names) else names for i, names in enumerate(result)
    )


def spec_on_mesh(path: str, w: Any, annotated: Spec) -> Spec:
    """Return how a kernel is split over its mesh: as its type says, or else as annotated."""
    mesh, names = meshes.mesh_of(w), _resolved(meshes.as_spec(annotated, w.ndim))
    unknown = {name for entry in names for name in entry} - set(mesh.axis_names)
    if unknown and mesh.auto_axes and mesh.size > 1 and not _active_rules():
        warnings.warn(
            f"{path} is annotated with {min(unknown)!r}, which is no axis of the mesh, so its"
            " update is not split over that; call the optimizer's init within your axis rules",
            stacklevel=1,
        )
    both = zip(meshes.as_spec(meshes.spec_of(w), w.ndim), names, strict=True)
    return tuple((*own, *(n for n in more if n in mesh.auto_axes)) for own, more in both)


def annotated_like(parameter: Any, tree: Any) -> Any:
    """Give the arrays that have a kernel's shape its annotation, as Adam's moments get it."""
    shape, box = content(parameter).shape, _wrapper(parameter)
    return jax.tree.map(lambda a: with_content(box, a) if a.shape == shape else a, tree)


def bare(state: Any) -> Any:
    """Return an optimizer's state without the wrappers around its devices' arrays."""
    hidden, pulses = jax.tree.map(content, (state.hidden, state.pulses), is_leaf=is_wrapper)
    return dataclasses.replace(state, hidden=hidden, pulses=pulses)


def wrapped_like(old: Any, new: Any) -> Any:
    """Return new arrays in the wrappers of old ones, and split over `Explicit` axes as those."""
    leaves = meshes.typed_like(jax.tree.leaves(old), jax.tree.leaves(new))
    return jax.tree.unflatten(jax.tree.structure(old), leaves)
