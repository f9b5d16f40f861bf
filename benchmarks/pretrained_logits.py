"""Compare the example models' logits with PyTorch's, digitally and on ideal tiles.

python benchmarks/pretrained_logits.py PYTHON_WITH_TIMM_AND_TRANSFORMERS
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import load_file

import jaxanalog as ja

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "examples"))

import gpt2  # noqa: E402
import resnet18  # noqa: E402

LIMIT = 1e-4


def main() -> None:
    jax.config.update("jax_default_matmul_precision", "highest")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.argv[1], HERE / "torch_logits.py", f"{folder}/logits"], check=True)
        stored = load_file(f"{folder}/logits")
    tile, errors = ja.TileConfig(max_inputs=512, max_outputs=512), []
    for name, example, rules in [("ResNet-18", resnet18, []), ("GPT-2", gpt2, [(nnx.Embed, tile)])]:
        digital, expected = example.load(), stored[name]
        for kind, model in [
            ("digital", digital),
            ("tiles", ja.nnx.convert(digital, tile, rules=rules)),
        ]:
            found = nnx.jit(lambda model, x: model(x))(model, stored[f"{name} inputs"])
            errors.append(np.abs(found - expected).max() / np.abs(expected).max())
            print(f"{name}, {kind}: the largest error is {errors[-1]:.1e} of the largest logit")
    if not np.max(errors) <= LIMIT:
        sys.exit(f"That is over the limit of {LIMIT}.")


if __name__ == "__main__":
    main()
