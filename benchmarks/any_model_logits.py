"""Compare pretrained models on ideal tiles with PyTorch, and check that each weight is on tiles.

python benchmarks/any_model_logits.py [NAME ...]
"""

import gc
import sys

import jax
import numpy as np
import torch
import transformers as hf

import jaxanalog as ja

LIMIT = 1e-4
torch.manual_seed(0)
TOKENS = {"input_ids": torch.randint(1000, 20_000, (2, 12))}
IMAGES = {"pixel_values": torch.randn(1, 3, 224, 224)}
ANSWER = {"decoder_input_ids": torch.randint(1000, 20_000, (2, 5))}
MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        hf.AutoModelForSequenceClassification,
        TOKENS,
    ),
    "google-bert/bert-base-uncased": (hf.AutoModelForMaskedLM, TOKENS),
    "openai-community/gpt2": (hf.AutoModelForCausalLM, TOKENS),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (hf.AutoModelForCausalLM, TOKENS),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, TOKENS | ANSWER),
    "google/vit-base-patch16-224": (hf.AutoModelForImageClassification, IMAGES),
    "microsoft/resnet-50": (hf.AutoModelForImageClassification, IMAGES),
    "openai/whisper-tiny": (
        hf.AutoModelForSpeechSeq2Seq,
        {"input_features": torch.randn(2, 80, 3000)} | ANSWER,
    ),
}
LAYERS = torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, hf.pytorch_utils.Conv1D


def agrees(name: str) -> bool:
    kind, inputs = MODELS[name]
    module = kind.from_pretrained(name, dtype=torch.float32, use_safetensors=True)
    with torch.no_grad():
        expected = module(**inputs).logits.numpy()
    arrays = {keyword: tensor.numpy() for keyword, tensor in inputs.items()}
    function, params = ja.torch.to_jax(module, **inputs)
    # A gain of 1 sends each product through the tiles' own code.
    tile = ja.TileConfig(max_inputs=512, forward=ja.IO(out_gain=1.0))
    apply, params = ja.convert(function, tile, params, **arrays)
    error = np.abs(apply(params, None, **arrays).logits - expected).max() / np.abs(expected).max()
    matrices = len({id(part.weight) for part in module.modules() if isinstance(part, LAYERS)})
    summary = ja.summary(apply, params, **arrays)
    read = sum(bool(row.reads) for row in summary.layers.values())
    share = f"{summary.analog_operation_share:.1%}"
    print(name, f"{error:.1e}", f"{read} of {matrices}", share, sep=" | ", flush=True)
    return bool(error <= LIMIT) and read == matrices


def main() -> None:
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    print("Model | Largest error over largest logit | Matrices on tiles | Analog multiply-adds")
    results = []
    for name in sys.argv[1:] or MODELS:
        results.append(agrees(name))
        jax.clear_caches()
        gc.collect()
    if not all(results):
        sys.exit(f"An error is over the limit of {LIMIT}, or a matrix is not on tiles.")


if __name__ == "__main__":
    main()
