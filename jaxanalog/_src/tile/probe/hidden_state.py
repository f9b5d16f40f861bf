"""Hidden state by name."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxanalog._src.base import checks
from jaxanalog._src.base.arrays import Tree
from jaxanalog._src.hardware.devices.physics import confine
from jaxanalog._src.hardware.devices.sampling import symmetry_point
from jaxanalog._src.tile.probe.kernel_access import Chip, kernel_at, kernels, shaped, with_kernels
from jaxanalog._src.write.optim.algorithms.rule import Hidden, Rule, by_name

_POINT = "symmetry_point"


def paths(chip: Chip) -> list[str]:
    """Return the paths of the parameters that have devices."""
    return [kernel.path for kernel in kernels(chip)]


def hidden(chip: Chip, path: str | None = None) -> dict[str, Array]:
    """Return what lies behind one kernel, by name. All but the counters have the kernel's shape.

    Each device has `w`, its value without write noise; `step_up`, `step_down`, `w_min` and `w_max`;
    its `symmetry_point`, as a weight; and what its settings add. In an algorithm with several
    arrays these names start with the array's, and in a cell with the device's: "fast.w",
    "slow.plus.w_max". The algorithm adds its own, such as "buffer" and "chopper".
    """
    kernel = kernel_at(chip, path)
    fixed, state = kernel.restored()
    found = by_name(fixed) | by_name(state) | by_name(_symmetry_points(kernel.rule, fixed))
    return dict(sorted(found.items()))


def _symmetry_points(rule: Rule, fixed: Tree) -> Tree:
    return {
        name: {
            member: {_POINT: symmetry_point(device, own) - own.get("reference", 0)}
            for member, (device, _) in stage.cell.members.items()
            for own in [fixed[name][member]]
        }
        for name, stage in rule.stages.items()
    }


def set_hidden(chip: Chip, values: Mapping[str, ArrayLike], path: str | None = None) -> Chip:
    """Return the chip with some of what `hidden` lists replaced, by arrays or single numbers.

    Devices stay within their bounds, and the kernel follows them. Setting a symmetry point moves
    the device's reference. A chopper belongs to a line, and a running peak to a tile, so the value
    of their first device counts.
    """
    kernel = kernel_at(chip, path)
    rule, (usable, state) = kernel.rule, kernel.restored()
    checks.instance("values", values, kind=Mapping, example="a dict, such as {'buffer': 0}")
    known = by_name(usable) | by_name(state) | by_name(_symmetry_points(rule, usable))
    new = {}
    for name, value in values.items():
        new[name] = shaped(name, value, known[checks.choice("name", name, options=list(known))])
        if name.endswith("chopper") and checks.is_anywhere(jnp.abs(new[name]) != 1):
            raise ValueError(f"{name} has values other than 1 and -1; use those")

    def replaced(tree: Tree) -> Tree:
        leaves = [new.get(name, old) for name, old in by_name(tree).items()]
        return jax.tree.unflatten(jax.tree.structure(tree), leaves)

    fixed, state = replaced(kernel.hidden.fixed), replaced(state)
    points = _symmetry_points(rule, fixed) if any(k.endswith(_POINT) for k in new) else None
    for array, stage in rule.stages.items():
        for member, own in fixed[array].items():
            (name,) = by_name({array: {member: {_POINT: 0}}})
            prefix = name.removesuffix(_POINT)
            if checks.is_anywhere(own["w_min"] > own["w_max"]):
                raise ValueError(f"{prefix}w_min exceeds {prefix}w_max somewhere; set both")
            if points and name in new:
                if "reference" not in own:
                    raise ValueError(
                        f"{name} is moved by a reference, and the device has none; build it with"
                        " reference_variation=0, or set its steps instead"
                    )
                own["reference"] += points[array][member][_POINT] - new[name]
            if stage.pulses.scheme != "floating_point":
                state[array][member]["w"] = confine(state[array][member]["w"], own)
    return with_kernels(chip, kernel._replace(hidden=Hidden(fixed, state)).holding(state))


def pulse_counts(chip: Chip, path: str | None = None) -> dict[str, Array]:
    """Return each device's "pulses_up" and "pulses_down" in the optimizer's last update.

    Names start as in `hidden`. Transfers and refreshes count too, and resets do not.
    """
    counts = kernel_at(chip, path).pulses
    if counts is None:
        raise ValueError(
            "chip holds no pulse counts; pass count_pulses=True to the optimizer, or to"
            " ja.tile.update, which then returns them"
        )
    return by_name(counts)
