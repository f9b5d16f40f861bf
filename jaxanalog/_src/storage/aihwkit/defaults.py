"""The fields of aihwkit 1.2's classes, and their defaults."""

Fields = dict[str, object]
"""The fields of one class with their defaults. A nested class is a dict with a "class"."""


def _nested(kind: str, **fields: object) -> Fields:
    return {"class": kind, **fields}


def _zero(names: str) -> Fields:
    return dict.fromkeys(names.split(), 0.0)


def _off(names: str) -> Fields:
    return dict.fromkeys(names.split(), False)


def _on(names: str) -> Fields:
    return dict.fromkeys(names.split(), True)


def _unset(names: str) -> Fields:
    return dict.fromkeys(names.split())


_NOISE_SCALES: Fields = {"prog_noise_scale": 1.0, "read_noise_scale": 1.0, "drift_scale": 1.0}
_POWER_LAW = (
    _unset("prog_coeff g_converter g_max") | _NOISE_SCALES | {"t_read": 2.5e-7, "t_0": 20.0}
)
_PCM = _POWER_LAW | _unset("prog_coeff_g_max_reference")
_SIMPLE_DRIFT: Fields = {"nu": 0.0, "t_0": 1.0, "reset_tol": 1e-7}
_IDEAL: Fields = {"construction_seed": 0, "diffusion": 0.0, "lifetime": 0.0, "reset_std": 0.01}
_PULSED: Fields = {
    **_IDEAL,
    **_zero("corrupt_devices_prob diffusion_dtod lifetime_dtod reset reset_dtod up_down"),
    **_off("dw_min_dtod_log_normal perfect_bias count_pulses"),
    **dict.fromkeys(["dw_min_dtod", "dw_min_std", "w_max_dtod", "w_min_dtod"], 0.3),
    "corrupt_devices_range": 0.1,
    "drift": _nested("DriftParameter"),
    "dw_min": 0.001,
    "enforce_consistency": True,
    "up_down_dtod": 0.01,
    "w_max": 0.6,
    "w_min": -0.6,
}
_NOISY = _PULSED | {"write_noise_std": 0.0, "apply_write_noise_on_set": True}
_SOFT = _NOISY | _off("reverse_up reverse_down") | {"mult_noise": True, "reverse_offset": 0.01}
_REFERENCE = _zero("reference_mean reference_std") | _off("subtract_symmetry_point")
_POWER = _zero("pow_up_down pow_up_down_dtod") | {"pow_gamma": 1.0, "pow_gamma_dtod": 0.1}

_CELL: Fields = {"unit_cell_devices": [], "construction_seed": 0}
_VECTOR = _CELL | {"update_policy": "ALL", "first_update_idx": 0, "gamma_vec": []}
_TRANSFER: Fields = {
    **_CELL,
    **_zero("gamma with_reset_prob"),
    **_on("no_self_transfer units_in_mbatch transfer_columns scale_transfer_lr scale_fast_lr"),
    **dict.fromkeys(["transfer_every", "fast_lr", "transfer_lr"], 1.0),
    **{name: [] for name in ("gamma_vec", "transfer_every_vec", "transfer_lr_vec")},
    "n_reads_per_transfer": 1,
    "random_selection": False,
    "transfer_forward": _nested("IOParameters"),
    "transfer_update": _nested("UpdateParameters"),
}
_BUFFER = _TRANSFER | {
    "transfer_update": _nested(
        "UpdateParameters", desired_bl=1, **_off("update_bl_management update_management")
    ),
    "step": 1.0,
    "forget_buffer": True,
}
_CHOPPED: Fields = {
    **_BUFFER,
    **_zero("out_chop_prob auto_granularity momentum"),
    **_off("units_in_mbatch scale_fast_lr no_buffer auto_scale correct_gradient_magnitudes"),
    "in_chop_prob": 0.1,
    "in_chop_random": True,
    "buffer_granularity": 1.0,
    "auto_momentum": 0.99,
}
_MAPPED: Fields = {
    "pre_post": _nested("PrePostProcessingParameter"),
    "mapping": _nested("MappingParameter"),
}
_CONFIG = _MAPPED | {
    "forward": _nested("IOParameters"),
    "backward": _nested("IOParameters"),
    "update": _nested("UpdateParameters"),
}

DEFAULTS: dict[str, Fields] = {
    "SingleRPUConfig": _CONFIG | {"device": _nested("ConstantStepDevice")},
    "UnitCellRPUConfig": _CONFIG | {"device": _nested("UnitCell")},
    "DigitalRankUpdateRPUConfig": _CONFIG | {"device": _nested("DigitalRankUpdateCell")},
    "FloatingPointRPUConfig": _MAPPED | {"device": _nested("FloatingPointDevice")},
    "MappingParameter": {
        **_off("weight_scaling_columnwise weight_scaling_lr_compensation"),
        **_off("learn_out_scaling out_scaling_columnwise"),
        "digital_bias": True,
        "weight_scaling_omega": 0.0,
        "max_input_size": 512,
        "max_output_size": 512,
    },
    "InferenceRPUConfig": {
        "pre_post": _nested("PrePostProcessingParameter"),
        "mapping": _nested("MappingParameter"),
        "forward": _nested("IOParameters"),
        "backward": _nested("IOParameters", is_perfect=True),
        "noise_model": _nested("PCMLikeNoiseModel"),
        "drift_compensation": _nested("GlobalDriftCompensation"),
        "clip": _nested("WeightClipParameter"),
        "remap": _nested("WeightRemapParameter"),
        "modifier": _nested("WeightModifierParameter"),
    },
    "WeightClipParameter": {"fixed_value": -1.0, "sigma": 2.5, "type": "NONE"},
    "WeightRemapParameter": {
        **_zero("max_scale_range max_scale_ref"),
        "remapped_wmax": 1.0,
        "type": "NONE",
    },
    "WeightModifierParameter": {
        **_zero("std_dev res pdrop pcm_zero_thres pcm_t_inference"),
        **_zero("pcm_prob_at_reset pcm_prob_at_gmax pcm_prob_at_random"),
        **_off("per_batch_sample sto_round enable_during_test copy_last_column"),
        "dorefa_clip": 0.6,
        "rel_to_actual_wmax": True,
        "assumed_wmax": 1.0,
        "coeffs": [0.0105392, 0.0768, -0.046925],
        "type": "NONE",
        "g_max": 25.0,
        "pcm_t0": 20.0,
    },
    "PCMLikeNoiseModel": _PCM,
    "CustomDriftPCMLikeNoiseModel": _PCM | _unset("custom_drift_model"),
    "HermesNoiseModel": _PCM | {"num_devices": 2, "t_read": 5.12e-7, "t_0": None},
    "StateIndependentNoiseModel": _POWER_LAW | {"drift_nu_mean": 0.1, "drift_nu_std": 0.05},
    "ReRamWan2022NoiseModel": {
        **_unset("coeff_dic g_converter g_max coeff_g_max_reference"),
        "noise_scale": 1.0,
    },
    "ReRamCMONoiseModel": {
        **_unset("coeff_dict g_max g_min decay_dict read_dict"),
        **_NOISE_SCALES,
        "acceptance_range": 0.02,
    },
    "SinglePairConductanceConverter": _unset("g_max g_min"),
    "DualPairConductanceConverter": _unset("g_max g_min f_lst"),
    "NPairConductanceConverter": _unset("g_max g_min f_lst"),
    "CustomPairConductanceConverter": _unset("g_max g_min f_lst g_lst") | _on("invertibility_test"),
    "GlobalDriftCompensation": {},
    "GlobalDriftCompensationWithExactReference": {},
    "PerColumnDriftCompensation": {},
    "PrePostProcessingParameter": {"input_range": _nested("InputRangeParameter")},
    "InputRangeParameter": {
        **_off("enable manage_output_clipping"),
        **_on("learn_input_range gradient_relative"),
        "init_value": 3.0,
        "init_from_data": 100,
        "init_std_alpha": 3.0,
        "decay": 0.001,
        "input_min_percentage": 0.95,
        "output_min_percentage": 0.95,
        "gradient_scale": 1.0,
        "calibration_info": None,
    },
    "IOParameters": {
        **_off("is_perfect inp_sto_round out_sto_round"),
        **_zero("inp_noise inp_asymmetry out_noise_std out_asymmetry w_noise ir_drop nm_thres"),
        **_zero("out_nonlinearity out_nonlinearity_std slope_calibration v_offset_std r_series"),
        "w_read_asymmetry_dtod": 0.0,
        "mv_type": "ONE_PASS",
        "inp_bound": 1.0,
        "inp_res": 1 / 126,
        "out_bound": 12.0,
        "out_noise": 0.06,
        "out_res": 1 / 510,
        "out_scale": 1.0,
        "bound_management": "ITERATIVE",
        "noise_management": "ABS_MAX",
        "w_noise_type": "NONE",
        "ir_drop_g_ratio": 571428.5714285714,
        "v_offset_w_min": -1.0,
        "max_bm_factor": 1000,
        "max_bm_res": 0.25,
        "bm_test_negative_bound": True,
    },
    "UpdateParameters": {
        **_zero("res x_res_implicit d_res_implicit"),
        **_off("d_sparsity sto_round"),
        **_on("fixed_bl update_bl_management update_management"),
        "desired_bl": 31,
        "pulse_type": "STOCHASTIC_COMPRESSED",
        "um_grad_scale": 1.0,
    },
    "SimpleDriftParameter": _SIMPLE_DRIFT,
    "DriftParameter": {
        **_SIMPLE_DRIFT,
        **_zero("nu_dtod nu_std g_offset w_offset nu_k log_g0 w_noise_std"),
        "wg_ratio": 1.0,
    },
    "FloatingPointDevice": _zero("diffusion lifetime") | {"drift": _nested("SimpleDriftParameter")},
    "IdealDevice": _IDEAL,
    "ConstantStepDevice": _PULSED,
    "LinearStepDevice": {
        **_SOFT,
        **_zero("gamma_up gamma_down"),
        "gamma_up_dtod": 0.05,
        "gamma_down_dtod": 0.05,
        "allow_increasing": False,
        "mean_bound_reference": True,
    },
    "SoftBoundsDevice": _SOFT,
    "SoftBoundsPmaxDevice": {
        **_SOFT,
        **_unset("dw_min up_down w_max w_min"),
        "p_max": 1000,
        "alpha": 0.0005,
        "range_min": -1.0,
        "range_max": 1.0,
    },
    "SoftBoundsReferenceDevice": (
        _NOISY | _REFERENCE | _zero("slope_up_dtod slope_down_dtod") | _off("mult_noise")
    ),
    "ExpStepDevice": {
        **_NOISY,
        **_zero("dw_min_std_add dw_min_std_slope"),
        "A_up": 0.00081,
        "A_down": 0.36833,
        "gamma_up": 12.44625,
        "gamma_down": 12.78785,
        "a": 0.244,
        "b": 0.2425,
    },
    "PowStepDevice": _NOISY | _POWER,
    "PowStepReferenceDevice": _PULSED | _POWER | _REFERENCE | {"n_estimation_steps": -1},
    "PiecewiseStepDevice": _NOISY | {"piecewise_up": [1], "piecewise_down": [1]},
    "UnitCell": _CELL,
    "VectorUnitCell": _VECTOR,
    "ReferenceUnitCell": _VECTOR | {"update_policy": "SINGLE_FIXED", "gamma_vec": [1.0, -1.0]},
    "OneSidedUnitCell": {
        **_CELL,
        "refresh_every": 0,
        "units_in_mbatch": True,
        "refresh_upper_thres": 0.75,
        "refresh_lower_thres": 0.25,
        "refresh_forward": _nested("IOParameters"),
        "refresh_update": _nested("UpdateParameters"),
        "copy_inverted": False,
    },
    "TransferCompound": _TRANSFER,
    "BufferedTransferCompound": _BUFFER | {"thres_scale": 1.0, "momentum": 0.1},
    "ChoppedTransferCompound": _CHOPPED,
    "DynamicTransferCompound": {
        **_CHOPPED,
        **_off("in_chop_random experimental_correct_accumulation"),
        "buffer_cap": 0.0,
        "tail_weightening": 5.0,
    },
    "DigitalRankUpdateCell": {"device": _nested("VectorUnitCell"), "construction_seed": 0},
    "MixedPrecisionCompound": {
        **_on("stoc_round_x stoc_round_d"),
        **dict.fromkeys(["construction_seed", "n_x_bins", "n_d_bins"], 0),
        "device": _nested("VectorUnitCell"),
        "transfer_every": 1,
        "n_rows_per_transfer": -1,
        "random_row": False,
        "granularity": 0.0,
        "transfer_lr": 1.0,
    },
}
