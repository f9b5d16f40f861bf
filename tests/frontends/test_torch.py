"""`ja.torch` computes what PyTorch does, and `ja.convert` puts all its weight products on tiles."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny_transformers
import torch
import transformers
from support import KEY, assert_close, refused
from torch import nn
from torch.nn import functional

import jaxanalog as ja


def arrays(tensors):
    return jax.tree.map(
        lambda tensor: (
            tensor.detach().float().numpy() if tensor.is_floating_point() else tensor.numpy()
        ),
        tensors,
    )


def assert_same(actual, tensor, share=1e-4):
    expected = arrays(tensor)
    assert actual.shape == expected.shape
    assert np.abs(np.float64(actual) - expected).max() <= share * np.abs(expected).max()


def assert_all_analog(module, apply, params, inputs):
    """Each matrix of a layer with a product is on tiles, and only attention's products are not."""
    kinds = nn.Linear, nn.Conv1d, nn.Conv2d, transformers.pytorch_utils.Conv1D
    weights = {id(part.weight) for part in module.modules() if isinstance(part, kinds)}
    names = {name for name, weight in module.named_parameters() if id(weight) in weights}
    assert set(ja.models.layers(params)) == names
    summary = ja.summary(apply, params, **inputs)
    assert all(summary.layers[name].reads for name in names)


@pytest.mark.parametrize("family", tiny_transformers.FAMILIES)
def test_a_family_gives_pytorchs_logits_on_ideal_tiles(family):
    module = tiny_transformers.built(family)
    example, other = (tiny_transformers.inputs(family, *shape) for shape in ((2, 5), (3, 7)))
    function, params = ja.torch.to_jax(module, **example)
    tile = ja.TileConfig(max_inputs=8, weight_scaling=ja.WeightScaling(), forward=ja.IO(out_gain=1))
    apply, params = ja.convert(function, tile, params, **arrays(example))
    assert_same(jax.jit(apply)(params, None, **arrays(other)).logits, module(**other).logits)
    assert_all_analog(module, apply, params, arrays(example))


def test_a_pretrained_model_gives_pytorchs_logits():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    module = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(["a charming journey", "bleak"], padding=True, return_tensors="pt")
    inputs = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    function, params = ja.torch.to_jax(module, **inputs)
    apply, params = ja.convert(function, ja.TileConfig(), params, **arrays(inputs))
    assert_same(apply(params, None, **arrays(inputs)).logits, module(**inputs).logits)
    assert_all_analog(module, apply, params, arrays(inputs))


class Of(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(*self.parts, x)


def in_place(x):
    y = x.clone()
    y[:, 1] *= 2
    y[..., ::2] += 1
    y[y < 0] = 3
    return y.relu_()


def indexed(x):
    order = x.argsort(-1, descending=True)
    picked = x.gather(2, order[:, :2, :3].clamp(max=4)), x[:, [2, 0], :, order[0, 0, 0, :2]]
    put = x.scatter(3, order[..., :2], x[..., :2] * 2) + x.scatter_add(
        3, order[..., :1], x[..., :1]
    )
    return *picked, put, x.topk(2, 2).values, x.max(1).indices, order // 2, order % 3, x.tril()


MODULES = {
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2, padding_mode="reflect"),
        nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2),
        nn.Conv2d(4, 4, 2, padding="same", groups=4),
        nn.Flatten(2),
        nn.Conv1d(4, 3, 3, padding=1, padding_mode="circular"),
    ),
    "norms": lambda: nn.Sequential(
        nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Softplus(), nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm([7, 6]), nn.Dropout(), nn.RMSNorm(6), nn.Linear(6, 3),
    ),
    "pools": lambda: Of(
        lambda linear, x: [
            linear(x),
            functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            functional.max_pool2d(x.detach(), 2, dilation=2),
            functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
            functional.avg_pool2d(x, 3, 3, 1, ceil_mode=True, count_include_pad=False),
            functional.adaptive_avg_pool2d(x, (3, 4)),
            functional.max_pool1d(x[0], 2),
            functional.adaptive_max_pool2d(x, (3, 4)),
            functional.interpolate(x, scale_factor=1.1, mode="bilinear"),
            x.unfold(2, 3, 2),
            functional.interpolate(x, scale_factor=2),
            functional.interpolate(x, (5, 9), mode="bilinear"),
        ],
        nn.Linear(6, 2),
    ),
    "activations": lambda: Of(
        lambda linear, *parts: [part(linear(parts[-1])) for part in parts[:-1]],
        nn.Linear(6, 6), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ELU(), nn.SELU(), nn.ReLU6(),
        nn.LeakyReLU(0.2), nn.PReLU(), nn.Hardswish(), nn.Mish(), nn.LogSoftmax(1), nn.GLU(),
    ),
    "arrays": lambda: Of(
        lambda linear, x: [
            in_place(linear(x)), *indexed(x), x.var(1), x.std((0, 2), correction=0), x.cumsum(2),
            x.roll(1, 2), x.repeat(1, 2, 1, 1), functional.pad(x, (1, -1, 0, 2), value=2.0),
            torch.einsum("abcd,abed->ace", x, x), x.norm(dim=1), (x > 0).sum(1), x.detach() * x,
            (5 * x.detach()).sum(1, dtype=torch.int64), (200 * (x > 0)).to(torch.uint8).cumsum(1),
            torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
        ],
        nn.Linear(6, 6),
    ),
    "recurrent": lambda: Of(
        lambda lstm, gru, x: gru(lstm(x[0])[0])[0], nn.LSTM(6, 3, bidirectional=True), nn.GRU(6, 2)
    ),
    "transformer": lambda: Of(
        lambda model, x: model(x[0], x[1]), nn.Transformer(6, 2, 1, 1, 8, batch_first=True)
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODULES)
def test_values_and_gradients_are_pytorchs(name):
    torch.manual_seed(0)
    module, x = MODULES[name](), torch.randn(2, 4, 7, 6)
    module(x)  # This gives the batch statistics some values.
    function, params = ja.torch.to_jax(module, x)
    assert module.training
    apply, params = ja.convert(function, ja.TileConfig(), params, arrays(x))

    def loss(params, x):
        results = jax.tree.leaves(apply(params, None, x))
        return sum(jnp.sin(y).sum() for y in results), results

    (grads, d_x), results = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, arrays(x))
    expected = jax.tree.leaves(module.eval()(x.requires_grad_()))
    sum(y.sin().sum() for y in expected).backward()
    for pair in zip([*results, d_x], [*expected, x.grad], strict=True):
        assert_same(*pair)
    grads = ja.to_digital(grads)
    for name, parameter in module.named_parameters():
        assert_close(grads.pop(name), arrays(parameter.grad), 1e-3)
    assert not grads


def test_trained_weights_go_back_under_all_their_names():
    module, example = tiny_transformers.built("gpt2"), tiny_transformers.inputs("gpt2", 2, 5)
    function, digital = ja.torch.to_jax(module, **example)
    assert set(module.state_dict()) - set(digital) == {"lm_head.weight"}
    tile = ja.TileConfig(out_scale="column", adapter_rank=2)
    apply, params = ja.convert(function, tile, digital, **arrays(example))
    params, before = (
        jax.tree.map(lambda a: 0.9 * a + 0.01, params),
        arrays(module(**example).logits),
    )
    module.load_state_dict(ja.torch.state_dict(module, params))
    assert_same(apply(params, None, **arrays(example))[0], module(**example).logits)
    assert_close(function(digital, **example)["logits"], before, 1e-4)


@pytest.mark.parametrize("family", ["gpt2", "smollm2"])
def test_generation_with_a_cache_gives_pytorchs_tokens(family):
    module = tiny_transformers.built(family)
    prompt = tiny_transformers.inputs(family, 2, 4)["input_ids"]
    expected = prompt
    for _ in range(6):
        expected = torch.cat([expected, module(expected).logits[:, -1:].argmax(-1)], 1)
    function, params = ja.torch.decoder(module)
    prompt, cache = prompt.numpy(), function.empty_cache(2, 9)
    apply, params = ja.convert(function, ja.TileConfig(), params, prompt, cache)
    assert_close(
        ja.models.generate(apply, params, prompt, cache, tokens=6), arrays(expected[:, 4:])
    )
    with refused("room for 10 tokens"):
        ja.models.generate(apply, params, prompt, cache, tokens=7)


def test_heads_that_share_their_keys_share_their_gain_cells():
    module, example = tiny_transformers.built("smollm2"), tiny_transformers.inputs("smollm2", 2, 5)
    function, params = ja.torch.to_jax(module)
    apply, params = ja.convert(
        function, ja.TileConfig(), params, attention=ja.GainCells(), **example
    )
    assert_same(apply(params, None, **example).logits, module(**example).logits)
    assert ja.summary(apply, params, **arrays(example)).layers["attention/1/keys"].shape == (
        1,
        8,
        5,
    )


def test_generation_runs_in_bfloat16_on_a_chip():
    module = tiny_transformers.built("smollm2").to(torch.bfloat16)
    prompt = tiny_transformers.inputs("smollm2", 2, 4)["input_ids"]
    function, params = ja.torch.decoder(module)
    arguments = prompt.numpy(), function.empty_cache(2, 8)
    tile = ja.TileConfig(forward=ja.IO(out_noise=1e-3))
    apply, params = ja.convert(function, tile, params, *arguments)
    logits, cache = jax.jit(apply)(params, KEY, *arguments)
    assert logits.dtype == cache.keys[0].dtype == jnp.bfloat16
    assert_same(logits, module(prompt).logits, 0.05)
    chip = ja.inference.drift(params, seconds=60, key=KEY, memory=ja.presets.pcm_memory)
    tokens = ja.models.generate(apply, chip, *arguments, tokens=5, key=KEY, temperature=2.0)
    assert tokens.shape == (2, 5)
    assert 0 <= tokens.min() < tokens.max() < 50


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


def test_bad_modules_are_named():
    x, quantised = torch.ones(3, 3), nn.Linear(3, 3)
    quantised.weight = nn.Parameter(torch.ones(3, 3, dtype=torch.int8), requires_grad=False)
    for module, message in [
        (Of(lambda x: torch.lgamma(x) + torch.digamma(x)), "aten.digamma.default, aten.lgamma"),
        (Of(lambda x: x if x.sum() > 0 else -x), "control flow.*torch.cond"),
        (Of(lambda x: x[x > 0]), "a shape, that depends on the data"),
        (Counting(), "changes calls"),
        (quantised, "weight is quantised"),
        (nn.Linear(3, 3, device="meta"), "weight has no values"),
        (nn.Linear(3, 3).state_dict(), "not its state dict"),
    ]:
        with refused(message):
            ja.torch.to_jax(module, x)
    with refused("ja.torch.to_jax"):
        ja.convert(nn.Linear(3, 3), ja.TileConfig(), x)
    with refused("BertForSequenceClassification, which does not decode"):
        ja.torch.decoder(tiny_transformers.built("bert"))
    with refused("max_position_embeddings is 32"):
        ja.torch.decoder(tiny_transformers.built("gpt2"))[0].empty_cache(1, 33)


def test_pytorch_is_an_extra():
    program = "import sys, jaxanalog as ja; assert 'torch' not in sys.modules\n"
    program += "sys.modules['torch'] = None; ja.torch"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ja.torch needs torch, which is not installed" in result.stderr
    assert '".[torch]"' in result.stderr
