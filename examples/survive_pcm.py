"""A pretrained transformer on PCM chips: mapped directly, rescaled, and fine-tuned.

    python examples/survive_pcm.py sst2 train.tsv dev.tsv
    python examples/survive_pcm.py wikitext wiki.test.raw

The first gives DistilBERT's accuracy on SST-2, from GLUE's files. The second gives distilgpt2's
perplexity on the end of a text, whose start calibrates and trains. The ranges' quantile is
chosen on training data. The control is the digital model after the same fine-tune and batches.
"""

import argparse
import csv
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers
from jax import Array

import jaxanalog as ja

TIMES = {"1 s": 1.0, "1 day": 86_400.0, "1 year": 31_536_000.0}
TILE = ja.presets.inference_tile.replace(weight_noise=ja.WeightNoise(additive=0.03))
Inputs = dict[str, np.ndarray]
Batch = tuple[Inputs, np.ndarray]
"""A model's keywords, and the right class of each prediction, or -1 for padding."""
Model = Callable[[object, Array, Inputs], Array]
"""`model(params, key, inputs)` gives the logits."""


class Problem(NamedTuple):
    module: transformers.PreTrainedModel
    train: list[Batch]
    test: list[Batch]
    rules: list[tuple[str, None]]
    learning_rate: float
    is_accuracy: bool


def sst2(train_file: Path, test_file: Path) -> Problem:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def rows(path: Path) -> list[list[str]]:
        lines = path.read_text("utf-8-sig").splitlines()[1:]
        return list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))

    def batches(rows: list[list[str]], size: int, length: int) -> list[Batch]:
        texts, labels = zip(*rows, *[("", -1)] * (-len(rows) % size), strict=True)
        inputs = tokenizer(
            list(texts), padding="max_length", max_length=length, return_tensors="np"
        )
        names, labels = ("input_ids", "attention_mask"), np.int32(labels)
        parts = (slice(start, start + size) for start in range(0, len(texts), size))
        return [({name: inputs[name][part] for name in names}, labels[part]) for part in parts]

    def of_lengths(rows: list[list[str]], low: int, high: int) -> list[list[str]]:
        tokens = tokenizer([text for text, _ in rows])["input_ids"]
        return [row for row, one in zip(rows, tokens, strict=True) if low < len(one) <= high]

    train, test = of_lengths(rows(train_file), 16, 32), rows(test_file)
    lengths = (0, 16), (16, 24), (24, 32), (32, 40), (40, 64)
    if len(of_lengths(test, 0, 64)) < len(test):
        raise SystemExit(f"{test_file} has a sentence of over 64 tokens; use GLUE's dev.tsv")
    test_batches = [b for pair in lengths for b in batches(of_lengths(test, *pair), 16, pair[1])]
    module = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return Problem(module, batches(train, 16, 32), test_batches, [], 3e-5, True)


def wikitext(text_file: Path) -> Problem:
    name, length, tested = "distilbert/distilgpt2", 256, 16
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = np.int32(tokenizer(text_file.read_text("utf-8-sig"), verbose=False)["input_ids"])
    passages = tokens[len(tokens) % (2 * length + 2) :].reshape(-1, 2, length + 1)
    batches = [({"input_ids": pair[:, :-1]}, pair[:, 1:]) for pair in passages]
    module = transformers.AutoModelForCausalLM.from_pretrained(name)
    rules = [("transformer.wte", None)]  # The embedding, and so the head that is tied to it.
    return Problem(module, batches[:-tested], batches[-tested:], rules, 2e-4, False)


def cross_entropy(logits: Array, targets: Array) -> Array:
    each = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(targets, 0))
    return each.mean(where=targets >= 0)


def score(problem: Problem, model: Model, params: object, key: Array) -> float:
    """Return the accuracy in per cent, or the perplexity."""
    found = []
    for number, (inputs, targets) in enumerate(problem.test):
        logits = model(params, jax.random.fold_in(key, number), inputs)
        if problem.is_accuracy:
            found += (np.argmax(logits, -1) == targets)[targets >= 0].tolist()
        else:
            found.append(float(cross_entropy(logits, targets)))
    return float(100 * np.mean(found) if problem.is_accuracy else np.exp(np.mean(found)))


def tuned(
    model: Model,
    params: object,
    tx: optax.GradientTransformation,
    teacher: Callable[[Inputs], Array],
    batches: list[Batch],
) -> object:
    """Return the parameters after a step on each batch, towards its labels and the teacher."""

    def loss(params: object, key: Array, batch: Batch, taught: Array) -> Array:
        logits = model(params, key, batch[0])
        distillation = ja.optim.distillation_loss(logits, taught, where=batch[1] >= 0)
        return cross_entropy(logits, batch[1]) + distillation

    @jax.jit(donate_argnums=(0, 1))
    def step(params: object, state: object, *arguments: object) -> tuple[object, object]:
        updates, state = tx.update(jax.grad(loss)(params, *arguments), state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.tree.map(jnp.copy, params), tx.init(params)
    for number, batch in enumerate(batches):
        arguments = jax.random.key(number), batch, teacher(batch[0])
        params, state = jax.block_until_ready(step(params, state, *arguments))
    return params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problem", choices=["sst2", "wikitext"])
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=80, help="of each fine-tune")
    parser.add_argument("--chips", type=int, default=3)
    parser.add_argument("--quantiles", type=float, nargs="+", default=[0.99995, 0.9997, 0.999])
    options, start, key = parser.parse_args(), time.perf_counter(), jax.random.key(0)
    problem = {"sst2": sst2, "wikitext": wikitext}[options.problem](*options.files)
    order = np.random.default_rng(0).permutation(len(problem.train))
    train = [problem.train[i] for i in np.resize(order, options.steps)]
    first = [problem.train[i][0] for i in np.resize(order, 8)]
    calibration, trials = first[:4], first[4:]

    module, pretrained = ja.torch.to_jax(problem.module)

    def function(params: object, inputs: Inputs) -> Array:
        return module(params, **inputs).logits

    def digital(params: object, key: Array, inputs: Inputs) -> Array:
        return function(params, inputs)

    def teacher(inputs: Inputs) -> Array:
        return compiled(pretrained, key, inputs)

    compiled = jax.jit(digital)
    apply, params = ja.convert(function, TILE, pretrained, calibration[0], rules=problem.rules)

    def error(params: object) -> float:
        """Return how far a chip is from the teacher after a day, on some training data."""
        memory = ja.presets.pcm_memory
        chip = ja.inference.drift(params, seconds=TIMES["1 day"], key=key, memory=memory)
        return sum(
            float(ja.optim.distillation_loss(apply(chip, key, x), teacher(x))) for x in trials
        )

    def best(prepare: Callable[..., object]) -> tuple[float, object]:
        """Return the quantile with the least error, and the parameters prepared with it."""
        found = (
            (q, prepare(params, calibration, quantile=q, apply=apply)) for q in options.quantiles
        )
        return min(found, key=lambda pair: error(pair[1]))

    def report(name: str, control: float, params: object) -> None:
        """Print the control's score, and each chip's at each time."""
        found = np.zeros((len(TIMES), options.chips))
        for number in range(options.chips):
            keys = jax.random.split(jax.random.fold_in(key, number), 3)
            chip = ja.inference.program(params, ja.presets.pcm_memory, key=keys[0])
            for row, seconds in zip(found, TIMES.values(), strict=True):
                chip = ja.inference.drift(chip, seconds=seconds, key=keys[1])
                row[number] = score(problem, apply, chip, keys[2])
        cells = (", ".join(f"{value:.2f}" for value in row) for row in found)
        print(name, f"{control:.2f}", *cells, sep=" | ", flush=True)

    print("Weights", "Digital control", *TIMES, sep=" | ")
    control = score(problem, compiled, pretrained, key)
    for name, prepare in {
        "Direct": ja.inference.calibrate,
        "Rescaled": ja.inference.rescale,
    }.items():
        quantile, prepared = best(prepare)
        report(f"{name}, quantile {quantile}", control, prepared)
    params = prepared

    adam = optax.adam(optax.linear_schedule(problem.learning_rate, 0, options.steps))
    control = score(problem, compiled, tuned(digital, pretrained, adam, teacher, train), key)
    tx = ja.optim.hardware_aware(adam, sigmas=3.0, per="column")
    params = tuned(lambda *args: apply(*args, training=True), params, tx, teacher, train)
    report("Rescaled and fine-tuned", control, params)
    print(f"{(time.perf_counter() - start) / 60:.0f} minutes")


if __name__ == "__main__":
    main()
