"""Telling a complex `AnalogMatrix` from the real one of twice its size, which has its arrays."""

from typing import Any

import numpy as np

from jaxanalog._src.base.jax import processes
from jaxanalog._src.storage.checkpoint import leaf_names
from jaxanalog._src.tile.analog_matrix import AnalogMatrix

KEY = "is_complex"
"""The entry of hardware.json that says so for each matrix."""


def types(part: str, tree: Any) -> dict[str, bool]:
    """Return whether each matrix of a part is complex, by name."""
    return {
        name: one._is_complex for name, one in leaf_names.nodes(part, tree, AnalogMatrix).items()
    }


def check_types(saved: dict[str, bool], own: dict[str, bool]) -> None:
    """Refuse a matrix that is complex on one side only."""
    for name in saved.keys() & own.keys():
        if saved[name] != own[name]:
            there, here = ("complex", "real") if saved[name] else ("real", "complex")
            raise ValueError(
                f"{name} is a {there} matrix in the checkpoint and a {here} one here; load it into"
                f" a {there} AnalogMatrix of the saved shape"
            )


def known_to_be_real(part: str, loaded: Any) -> dict[str, bool]:
    """Return `types` for the matrices whose weights are not the four blocks of a complex one.

    A checkpoint of version 0.1.0 tells no more.
    """

    def has_blocks(matrix: AnalogMatrix) -> bool:
        halves = np.split(np.asarray(processes.local(matrix._state.weights)), 2, -2)
        (a, b), (c, d) = (np.split(half, 2, -1) for half in halves)
        return np.array_equal(a, d) and np.array_equal(b, -c)

    found = leaf_names.nodes(part, loaded, AnalogMatrix).items()
    return {name: False for name, matrix in found if matrix._is_complex and not has_blocks(matrix)}
