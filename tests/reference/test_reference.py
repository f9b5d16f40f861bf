"""A quick part of the reference suite. `make validate` runs all of it."""

import json
from pathlib import Path

import input_ranges
import numpy as np
import pytest
from adapter import make_tile
from check import check_case, load_cases
from flax import nnx
from support import in_kernel

import jaxanalog as ja
from jaxanalog._src.write.pulses import engine

QUICK = [
    *("io/default", "io/default_backward_sparse", "io/inp_sto_round", "io/bm_iterative"),
    *("io/bm_max_factor", "io/bm_max_res"),
    *("device/exp", "device/soft_bounds_zero_shifted", "device/decay_to_reset"),
    *("update/batch_16", "update/conv", "update/mean_count", "update/growing_managed"),
    "compound/agad_per_sample_32",
    "compound/preset_MixedPrecisionPCM",
    *("io/combined", "inference/preset_StandardHWA", "inference/hermes_2_global"),
    *("inference/reram_cmo", "inference/channelwise_remap"),
]
CASES = [*load_cases(), *load_cases(Path(__file__).with_name("more_cases.jsonl"))]


@pytest.mark.parametrize("name", ["device/exp", "update/batch_16", "compound/agad_per_sample_32"])
def test_the_kernel_agrees_with_aihwkit(name, retune):
    retune(engine, _walk=in_kernel(engine._walk))
    test_agrees_with_aihwkit(name)


@pytest.mark.parametrize("name", QUICK)
def test_agrees_with_aihwkit(name):
    (case,) = [case for case in CASES if case["name"] == name]
    assert not check_case(make_tile, case)


@pytest.mark.parametrize("name", input_ranges.PROBLEMS)
def test_a_learned_range_moves_as_aihwkits(name):
    config = json.loads(Path(__file__).with_name("presets.json").read_text())
    config = config["StandardHWATrainingPreset"]
    config["pre_post"]["input_range"] |= input_ranges.PROBLEMS[name]
    (w, batches), tile = input_ranges.data(), ja.aihwkit.from_dict(config).tile
    layer = ja.nnx.AnalogLinear(*w.shape, use_bias=False, tile=tile, rngs=nnx.Rngs(0))
    layer.kernel[...] = w

    @nnx.scan
    def train(layer, x):
        grads = nnx.grad(lambda layer: ((layer(x) - x @ w) ** 2).mean())(layer)
        layer.input_range[...] -= input_ranges.RATE * grads.input_range[...]
        return layer, layer.input_range[0]

    ranges = train(layer, batches)[1][input_ranges.EVERY - 1 :: input_ranges.EVERY]
    np.testing.assert_allclose(ranges, json.loads(input_ranges.FILE.read_text())[name], rtol=0.03)
