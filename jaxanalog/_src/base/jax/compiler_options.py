"""The settings of XLA under which a training step runs fastest."""

import jax

_CPU = {
    # The pulse engines are integer arithmetic on long vectors. XLA stops at 256 bits by itself.
    "xla_cpu_prefer_vector_width": 512,
    # The default order lets kernels overlap. For many small ones that costs more than it gains.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


def for_step() -> dict[str, object] | None:
    """Return the `compiler_options` of a step. Only the outermost `jax.jit` can take them."""
    return _CPU if jax.default_backend() == "cpu" else None
