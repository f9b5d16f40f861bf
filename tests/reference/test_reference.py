"""A quick part of the reference suite. `make validate` runs all of it."""

from pathlib import Path

import pytest
from adapter import make_tile
from check import check_case, load_cases

QUICK = [
    *("io/default", "io/default_backward_sparse", "io/inp_sto_round", "io/bm_iterative"),
    *("io/bm_max_factor", "io/bm_max_res"),
    *("device/exp", "device/soft_bounds_zero_shifted", "device/decay_to_reset"),
    *("update/batch_16", "update/conv", "update/mean_count", "update/growing_managed"),
    *("compound/tiki_taka_per_batch_32", "compound/agad_per_sample_32"),
    "compound/preset_MixedPrecisionPCM",
]
CASES = [*load_cases(), *load_cases(Path(__file__).with_name("more_cases.jsonl"))]


@pytest.mark.parametrize("name", QUICK)
def test_agrees_with_aihwkit(name):
    (case,) = [case for case in CASES if case["name"] == name]
    assert not check_case(make_tile, case)
