"""PyTorch modules as JAX functions, for `ja.convert`. It needs the extra "torch"."""

from jaxanalog._src.base.extras import require as _require

_require("ja.torch", "torch", "torch")

from jaxanalog._src.frontends.torch.cached_decoder import decoder  # noqa: E402
from jaxanalog._src.frontends.torch.torch_function import state_dict, to_jax  # noqa: E402

__all__ = ["decoder", "state_dict", "to_jax"]
