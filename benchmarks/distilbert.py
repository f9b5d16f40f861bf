"""DistilBERT on PCM: the command's time and memory, the speed of reads, and aihwkit's results.

    python benchmarks/distilbert.py SST2_DEV.tsv --aihwkit PYTHON_WITH_AIHWKIT_AND_TRANSFORMERS

Both simulators get aihwkit's standard hardware-aware preset, with each input scaled by its largest
magnitude in place of learned ranges, so that no calibration can differ between them.
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import transformers

import jaxanalog as ja

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
DAY, SENTENCES, LENGTH = 86_400, 64, 16


def seconds(function: Callable[[], object], repeats: int = 1) -> list[float]:
    found = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(function())
        found.append(time.perf_counter() - start)
    return found


def command(texts: list[str], calibration: Path, folder: Path) -> None:
    """Time the command on one batch, with nothing in the compile cache."""
    (data := folder / "batch.tsv").write_text("".join(f"{text}\t0\n" for text in texts), "utf-8")
    options = ["--calibration", calibration, "--output", folder / "run"]
    options += ["--chips", "2", "--seconds", "1", str(DAY)]
    start, environment = time.perf_counter(), os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "0"}
    arguments = [sys.executable, "-m", "jaxanalog", "evaluate", MODEL, "--data", data, *options]
    pipes = {"stderr": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    with subprocess.Popen(arguments, text=True, env=environment, **pipes) as process:
        first = [time.perf_counter() - start for line in process.stderr if "chip 1 after" in line]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20  # Linux counts KiB.
    print(f"The command: {first[0]:.0f} s to the first result on a chip, and {peak:.1f} GiB")


def reads(function: Callable, digital: dict, inputs: dict) -> None:
    """Time a batch on programmed tiles beside the digital model. Each line drops more effects."""
    key, tile = jax.random.key(0), ja.presets.inference_tile
    compiled = jax.jit(function)
    reference = np.median(seconds(lambda: compiled(digital, inputs), 6)[1:])
    print(f"A digital batch of {inputs['input_ids'].size} tokens: {reference:.2f} s")
    plain = {"forward.read_noise": None, "forward.read_noise_kind": ja.IO().read_noise_kind}
    for name, changes in {
        "inference_tile": {},
        "without IR drop": {"forward.ir_drop": None},
        "without read noise too": {"forward.ir_drop": None, **plain},
    }.items():
        apply, params = ja.convert(function, tile.replace(changes), digital, inputs)
        chip = ja.inference.drift(params, seconds=DAY, key=key, memory=ja.presets.pcm_memory)
        for how, call in {"layer by layer": apply, "under jit": jax.jit(apply)}.items():
            first, *rest = seconds(lambda call=call, chip=chip: call(chip, key, inputs), 4)
            ratio = f"{np.median(rest):.2f} s, {np.median(rest) / reference:.1f} times digital"
            print(f"{name}, {how}: {ratio}; the first call {first:.0f} s", flush=True)
            if changes:
                break


def agreement(function: Callable, digital: dict, inputs: dict, theirs: dict, chips: int) -> None:
    """Compare the logits' errors after a day, and the time that programming and drift take."""
    setup = ja.aihwkit.preset("StandardHWATrainingPreset")
    changes = {"forward.input_scaling": "abs_max", "input_range": None}
    tile = setup.tile.replace(changes, block_clipped_errors=False)
    apply, params = ja.convert(function, tile, digital, inputs)
    ours: dict[str, list] = {"logits": [], "seconds": []}
    for key in jax.random.split(jax.random.key(0), chips):
        start = time.perf_counter()
        chip = ja.inference.drift(params, seconds=DAY, key=key, memory=setup.memory)
        jax.block_until_ready(chip)
        ours["seconds"].append(time.perf_counter() - start)
        ours["logits"].append(apply(chip, key, inputs))
    exact = np.diff(function(digital, inputs))[:, 0]
    for name, found in {"aihwkit": theirs, "jaxanalog": ours}.items():
        margins = np.diff(np.array(found["logits"]))[..., 0]
        figures = {
            "RMS error of the margin": np.sqrt(((margins - exact) ** 2).mean(1)),
            "slope against the digital margin": margins @ exact / (exact @ exact),
            "same class as digital": (margins * exact > 0).mean(1),
        }
        for what, values in figures.items():
            print(f"{name}: {what} {values.mean():.3f} +- {values.std(ddof=1):.3f}")
        first, *rest = found["seconds"]
        print(f"{name}: programming and drift {np.median(rest):.1f} s, and {first:.1f} s at first")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--aihwkit", required=True)
    parser.add_argument("--chips", type=int, default=5)
    options = parser.parse_args()
    lines = options.data.read_text("utf-8-sig").splitlines()[1:]
    texts = [row[0] for row in csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [text for text in texts if len(tokenizer(text)["input_ids"]) <= LENGTH][:SENTENCES]
    encoded = tokenizer(texts, padding="max_length", max_length=LENGTH)
    inputs = {name: encoded[name] for name in ("input_ids", "attention_mask")}
    with tempfile.TemporaryDirectory() as folder:
        command(texts, options.data, Path(folder))
        job = {"model": MODEL, "inputs": inputs, "chips": options.chips, "seconds": DAY}
        (path := Path(folder, "job.json")).write_text(json.dumps(job))
        script = Path(__file__).with_name("distilbert_aihwkit.py")
        subprocess.run([options.aihwkit, script, path], check=True)
        theirs = json.loads(path.read_text())

    module = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    of_module, digital = ja.torch.to_jax(module)

    def function(params: dict, inputs: dict) -> jax.Array:
        return of_module(params, **inputs).logits

    arrays = {name: np.int32(values) for name, values in inputs.items()}
    agreement(function, digital, arrays, theirs, options.chips)
    reads(function, digital, arrays)


if __name__ == "__main__":
    main()
