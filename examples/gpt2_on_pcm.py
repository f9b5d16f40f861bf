"""GPT-2's perplexity on PCM chips, before and after a short hardware-aware fine-tune.

    python examples/gpt2_on_pcm.py BOOK.txt [--model FOLDER]

The end of the text is held out. The rest calibrates and trains. A digital fine-tune on the same
batches shows how much of the gain is just that of knowing the book.
"""

import argparse
import re
import resource
import time
from pathlib import Path

import gpt2
import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from pretrained import file_of
from tokenizers import Tokenizer

import jaxanalog as ja

LENGTH, BATCH, TESTED = 128, 4, 16
TIMES = {"1 s": 1.0, "1 hour": 3600.0, "1 day": 86_400.0, "1 year": 31_536_000.0}
TILE = ja.presets.inference_tile.replace(weight_noise=ja.WeightNoise(additive=0.02))
RULES = [(nnx.Embed, None)]  # The embeddings, and the head that is tied to them, stay digital.
BLOCKS = nnx.All(nnx.Param, nnx.PathContains("h"))


def passages(path: Path, source: str) -> np.ndarray:
    """Return a text's tokens as `[n, LENGTH + 1]`. Lines within a paragraph are joined."""
    paragraphs = re.split(r"\n\s*\n", path.read_text("utf-8-sig"))
    text = "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokens = Tokenizer.from_file(str(file_of(source, "tokenizer.json"))).compile().encode(text).ids
    count = len(tokens) // (LENGTH + 1)
    if count < 2 * TESTED:
        raise SystemExit(
            f"{path} has {len(tokens)} tokens; use {2 * TESTED * (LENGTH + 1)} or more"
        )
    return np.int32(tokens[: count * (LENGTH + 1)]).reshape(count, -1)


def loss(model: gpt2.GPT2, tokens: Array) -> Array:
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


compiled_loss = nnx.jit(loss)


def perplexity(model: gpt2.GPT2, tokens: np.ndarray) -> float:
    batches = tokens.reshape(-1, BATCH, LENGTH + 1)
    return float(np.exp(np.mean([compiled_loss(model, batch) for batch in batches])))


def calibrated(digital: gpt2.GPT2, train: np.ndarray) -> gpt2.GPT2:
    model = ja.nnx.convert(digital, TILE, rngs=nnx.Rngs(0), rules=RULES)
    model.eval()
    batches = train[np.random.default_rng(0).permutation(len(train))[: 4 * BATCH], :-1]
    return ja.inference.calibrate(model, np.split(batches, 4))


def tuned(
    model: gpt2.GPT2, tx: optax.GradientTransformation, train: np.ndarray, steps: int
) -> gpt2.GPT2:
    """Return a copy whose blocks have been trained."""
    model = nnx.clone(model)
    optimizer = nnx.Optimizer(model, tx, wrt=BLOCKS)

    @nnx.jit
    def step(model: gpt2.GPT2, optimizer: nnx.Optimizer, tokens: Array) -> None:
        optimizer.update(model, nnx.grad(loss, argnums=nnx.DiffState(0, BLOCKS))(model, tokens))

    model.train()
    order = np.random.default_rng(1).permutation(len(train))
    for batch in np.resize(order, (steps, BATCH)):
        step(model, optimizer, train[batch])
        jax.block_until_ready(optimizer.step[...])
    model.eval()
    return model


def report(name: str, digital: gpt2.GPT2, model: gpt2.GPT2, test: np.ndarray, chips: int) -> None:
    """Print the perplexity without tiles, on unprogrammed ones, and on chips at each time."""
    found = np.zeros((chips, len(TIMES)))
    for number in range(chips):
        program_key, drift_key = jax.random.split(jax.random.key(number))
        chip = ja.nnx.program(model, ja.presets.pcm_memory, key=program_key)
        for i, seconds in enumerate(TIMES.values()):
            found[number, i] = perplexity(ja.nnx.drift(chip, seconds=seconds, key=drift_key), test)
    row = [perplexity(digital, test), perplexity(model, test), *found.mean(0)]
    print(f"{name:<16}", *(f"{value:>10.1f}" for value in row), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a text in UTF-8")
    parser.add_argument("--model", default=gpt2.MODEL, help="a folder, or a name on Hugging Face")
    parser.add_argument("--steps", type=int, default=40, help="of each fine-tune")
    parser.add_argument("--chips", type=int, default=1, help="to average over")
    options, start = parser.parse_args(), time.perf_counter()
    train, test = np.split(passages(options.text, options.model), [-TESTED])
    digital = gpt2.load(options.model)
    model = calibrated(digital, train)
    print(ja.summary(model, test[:1, :-1]), end="\n\n")
    print(f"{'perplexity':<16}", *(f"{name:>10}" for name in ("digital", "calibrated", *TIMES)))
    report("pretrained", digital, model, test, options.chips)

    adam = optax.adam(optax.linear_schedule(2e-4, 0, options.steps))
    model = tuned(model, ja.optim.hardware_aware(adam), train, options.steps)
    report("hardware-aware", ja.nnx.to_digital(model), model, test, options.chips)
    digital = tuned(digital, adam, train, options.steps)
    report("tuned digitally", digital, calibrated(digital, train), test, options.chips)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB.
    print(f"\n{(time.perf_counter() - start) / 60:.1f} minutes, and at most {peak:.1f} GiB.")


if __name__ == "__main__":
    main()
