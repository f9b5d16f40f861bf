"""A recurrent layer whose weights are perturbed once for each sequence."""

import contextlib
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jaxanalog._src.frontends.nnx.nnx_crossbars import found_layers


class AnalogRNN(nnx.RNN):
    """`nnx.RNN` around a cell that has analog layers. It takes the same arguments.

    Each layer keeps one draw of weight noise over the sequence. Read noise is new at each step.
    """

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Run the cell over a sequence."""
        with contextlib.ExitStack() as stack:
            for layer in found_layers(self.cell).values():
                stack.enter_context(layer._holding_weight_noise(jnp.asarray(inputs)))
            return super().__call__(inputs, *args, **kwargs)
