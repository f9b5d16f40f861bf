"""Marking arithmetic in a traced program, so that the counts of digital operations skip it."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

P = ParamSpec("P")
T = TypeVar("T")
SIMULATION = "analog_simulation"
"""The name scope of arithmetic that stands for physics, and so is no digital work."""


def simulation(function: Callable[P, T]) -> Callable[P, T]:
    """Put a function's arithmetic in the scope `SIMULATION`."""

    @functools.wraps(function)
    def scoped(*args: P.args, **kwargs: P.kwargs) -> T:
        with jax.named_scope(SIMULATION):
            return function(*args, **kwargs)

    return scoped
