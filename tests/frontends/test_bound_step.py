"""`ja.nnx.jit_step` does what `nnx.jit` does, whatever happens to its objects between calls."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from support import KEY, assert_close, normal

import jaxanalog as ja

X = normal(0, 8, 4)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Box:
    shift: nnx.Variable


class Net(nnx.Module):
    """It has a layer that is used twice, a mode, statistics, and an array that is no variable."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = ja.nnx.AnalogLinear(4, 4, tile=ja.presets.training_tile, rngs=rngs)
        self.norm, self.second = nnx.BatchNorm(4, rngs=rngs), self.first
        self.offset, self.gains = jnp.ones((1, 4)), nnx.data([jnp.float32(1)])
        self.box, self.named = nnx.data(Box(nnx.Variable(0.0))), nnx.data({"up": jnp.float32(1)})
        self.table, self.unhashable = nnx.Variable({"up": jnp.float32(1)}), [4, 4]

    def __call__(self, x):
        x = (
            x
            + self.box.shift.get_value()
            + self.named.get("up", 0)
            + self.table.get_value().get("up", 0)
        )
        return self.second(self.norm(self.first(x))) * self.gains[0] + self.offset


def trainee():
    model, tx = Net(), ja.optim.sgd(0.1, ja.presets.gokmen_vlasov, key=KEY)
    return model, nnx.Optimizer(model, tx, wrt=nnx.Param)


def train(model, optimizer, x, *, target=0.0):
    loss, grads = ja.nnx.value_and_grad(lambda model: jnp.mean((model(x) - target) ** 2))(model)
    optimizer.update(model, grads)
    return loss


@pytest.mark.parametrize("donate", [False, True])
def test_it_trains_as_nnx_jit_does(donate):
    ours, theirs = trainee(), trainee()
    start = jnp.copy(ours[0].first.kernel[...])
    steps = ja.nnx.jit_step(train, *ours, donate=donate), functools.partial(nnx.jit(train), *theirs)
    assert_close(*([step(X, target=1.0) for _ in range(3)] for step in steps))
    assert_close(*(jax.tree.leaves(nnx.state(one, nnx.Not(nnx.RngKey))) for one in (ours, theirs)))
    assert jnp.any(ours[0].first.kernel[...] != start)


CHANGES = {
    "mode": lambda model: model.eval(),
    "value": lambda model: model.first.kernel.set_value(-model.first.kernel[...]),
    "variable": lambda model: setattr(model.norm, "bias", nnx.Param(jnp.ones(4))),
    "layer": lambda model: setattr(model, "second", nnx.Linear(4, 4, rngs=nnx.Rngs(1))),
    "array": lambda model: setattr(model, "offset", jnp.zeros((1, 4))),
    "dataclass": lambda model: setattr(model.box, "shift", nnx.Variable(9.0)),
    "key": lambda model: model.named.update(down=model.named.pop("up")),
    "tree in a variable": lambda model: model.table.set_value({"down": jnp.float32(1)}),
    "list": lambda model: model.gains.insert(0, jnp.float32(3)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_it_sees_a_change_between_calls(change):
    model = Net()
    step = ja.nnx.jit_step(Net.__call__, model, donate=True)
    step(X)
    unchanged = nnx.clone(model)(X)
    change(model)
    expected = nnx.clone(model)(X)
    assert jnp.abs(expected - unchanged).max() > 0.1
    assert_close(step(X), expected)


def test_it_sees_new_metadata_and_traces_once_for_each_structure():
    traced, variable = [], nnx.Variable(jnp.float32(1), gain=2)

    def scaled(variable):
        traced.append(variable.gain)
        return variable[...] * variable.gain

    step, results = ja.nnx.jit_step(scaled, variable, donate=True), []
    for gain in (2, 3, 2, 2):
        variable.set_metadata("gain", gain)
        results.append(float(step()))
    assert (results, traced) == ([2, 3, 2, 2], [2, 3])


@pytest.mark.parametrize("donate", [False, True])
def test_only_donation_takes_arrays_and_only_those_that_change(donate):
    kept, moved = nnx.Variable(jnp.ones(3)), nnx.Variable(jnp.ones(3))
    before = kept[...], moved.get_raw_value()
    ja.nnx.jit_step(lambda a, b: b.set_value(a[...] + b[...]), kept, moved, donate=donate)()
    assert [a.is_deleted() for a in (kept.get_raw_value(), before[1])] == [False, donate]
    assert moved[...].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "fun",
    [
        lambda model: model.eval(),
        lambda model: model.sow(nnx.Intermediate, "seen", X),
        lambda model: setattr(model, "offset", model.offset + 1),
    ],
)
def test_a_change_that_it_would_lose_is_refused(fun):
    model = Net()
    with pytest.raises(ValueError, match="more than the values of variables"):
        ja.nnx.jit_step(fun, model, donate=True)()
    assert jnp.isfinite(model(X)).all()


def test_variables_that_share_an_array_can_be_donated():
    student = nnx.Variable(jnp.ones(3))
    teacher = nnx.clone(student)
    step = ja.nnx.jit_step(lambda a, b: a.set_value(a[...] + b[...]), student, teacher, donate=True)
    step(), step()
    assert (student[...].tolist(), teacher[...].tolist()) == ([3, 3, 3], [1, 1, 1])


def test_it_takes_gradients_and_is_refused_inside_a_transformation():
    model, optimizer = trainee()
    grads = ja.nnx.grad(lambda model: jnp.sum(model(X) ** 2))(model)
    step = ja.nnx.jit_step(lambda model, optimizer, g: optimizer.update(model, g), model, optimizer)
    step(grads)
    assert optimizer.step[...] == 1
    with pytest.raises(TypeError, match=r"use nnx\.jit there"):
        jax.jit(lambda: step(grads))()


def test_objects_and_arrays_in_each_other_s_place_are_refused():
    model, optimizer = trainee()
    with pytest.raises(TypeError, match="bind that too"):
        ja.nnx.jit_step(train, model)(optimizer, X)
    with pytest.raises(TypeError, match=r"objects\[2\]"):
        ja.nnx.jit_step(train, model, optimizer, X)
