"""Saving, loading and `fit`, from Python."""

import warnings
from functools import cache

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from probes import Probe, assert_same_state, bandit

import jaxpg
from jaxpg.algorithms.state import Counter
from jaxpg.runs import log, training
from jaxpg.runs.directory import RunDirectory

KEY = jax.random.key(0)


@cache
def small():
    algo = jaxpg.reinforce("cartpole-v1", num_envs=4, hidden=(5,), env_params={"gravity": 7.7})
    return algo, algo.init(KEY)


@pytest.fixture
def saved(tmp_path):
    """A run with checkpoints at 0 and 1 updates."""
    algo, state = small()
    for each in state, algo.step(state)[0]:
        jaxpg.save(tmp_path, algo, each)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "env", "options"),
    [
        ("reinforce", "Acrobot-v1", {"baseline": "value", "horizon": 9, "decay_updates": 8}),
        ("ppo", "Pendulum-v1", {"normalize_observations": True, "scale_rewards": True}),
    ],
)
def test_saving_half_way_changes_no_bit(tmp_path, name, env, options):
    algo = getattr(jaxpg, name)(env, num_envs=4, hidden=(5,), **options)
    half, _ = algo.train(algo.init(KEY), 5)
    jaxpg.save(tmp_path / "é 100% [a]", algo, half)
    loaded, state = jaxpg.load(tmp_path / "é 100% [a]")
    assert_same_state(loaded.train(state, 5)[0], algo.train(half, 5)[0])


def test_own_objects_are_passed_again_and_statistics_come_back(tmp_path):
    env = Probe(lambda key: 1000 + jax.random.normal(key, (2,)), lambda _, x, a: (x, 1.0 * a, True))
    own = {"env": env, "policy": nn.Dense(2), "optimizer": optax.rmsprop(0.01)}
    algo = jaxpg.reinforce(normalize_observations=True, mesh=jax.make_mesh((2,), ("x",)), **own)
    state, _ = algo.train(algo.init(KEY), 3)
    jaxpg.save(tmp_path, algo, state)
    with pytest.raises(ValueError, match=r"your own env and policy and optimizer"):
        jaxpg.load(tmp_path)
    with pytest.raises(ValueError, match="does not fit this algorithm"):
        jaxpg.load(tmp_path, **own | {"optimizer": optax.sgd(1)})
    loaded, again = jaxpg.load(tmp_path, **own)
    assert_same_state(again, state)
    assert len(again.updates.devices()) == 1
    seen = np.array([1000.5, 999])
    np.testing.assert_array_equal(
        loaded.distribution(again, seen).logits, algo.distribution(state, seen).logits
    )


def test_another_run_or_an_earlier_state_is_never_overwritten(saved):
    algo, state = small()
    with pytest.raises(FileExistsError, match="at update 1"):
        jaxpg.save(saved, algo, state)
    other = jaxpg.reinforce("CartPole-v1", num_envs=4, hidden=(5,))
    with pytest.raises(FileExistsError, match=r"other settings \(env_params.gravity is 7.7"):
        jaxpg.save(saved, other, state.replace(updates=jnp.int32(9)))
    with RunDirectory(saved).locked(), pytest.raises(OSError, match="another process"):
        jaxpg.save(saved, algo, state.replace(updates=jnp.int32(9)))
    assert_same_state(jaxpg.load(saved)[1], algo.step(state)[0])


def test_damage_to_any_file_never_yields_a_wrong_state(saved, recwarn):
    warnings.simplefilter("always")
    algo, first = small()
    states, fell_back = [first, algo.step(first)[0]], 0
    for path in [x for x in (saved / "checkpoints" / "1").rglob("*") if x.is_file()]:
        whole = path.read_bytes()
        path.write_bytes(whole[: len(whole) // 2])
        recwarn.clear()
        state = jaxpg.runs.saving.restore(RunDirectory(saved), algo)
        assert_same_state(state, states[int(state.updates)])
        if state.updates == 0:
            assert "is damaged: using 0" in str(recwarn.pop(UserWarning).message)
            fell_back += 1
        path.write_bytes(whole)
    assert fell_back >= 3


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text[:50], "cannot read"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "upgrade jaxpg"),
        (lambda text: text.replace('"reinforce"', '"save"'), "unknown algo"),
        (lambda text: text.replace("CartPole-v1", "os:abort"), "unknown environment"),
    ],
)
def test_a_bad_record_is_refused(saved, edit, cause):
    (saved / "run.json").write_text(edit((saved / "run.json").read_text()))
    with pytest.raises(ValueError, match=cause):
        jaxpg.load(saved)


def test_fit_equals_train_and_logs_exact_totals(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    (algo, state), chunks = small(), []
    state = state.replace(env_steps=Counter(jnp.uint32(0), jnp.uint32(2**32 - 9)))
    expected, metrics = algo.train(state, 30)
    assert_same_state(jaxpg.fit(algo, state, 30, out=tmp_path, callback=chunks.append), expected)
    logged = log.read(tmp_path / "metrics.csv")
    np.testing.assert_array_equal(
        logged["env_steps"], 2**32 - 9 + np.int64(metrics.env_steps).cumsum()
    )
    np.testing.assert_array_equal(np.float32(logged["grad_norm"]), metrics.grad_norm)
    assert RunDirectory(tmp_path).checkpoints() == [30, chunks[-2].updates]


def test_gradients_that_stay_not_finite_stop_the_run_with_the_cause():
    algo = jaxpg.reinforce(bandit(lambda action: jnp.nan), hidden=(4,))
    with pytest.raises(FloatingPointError, match="rewards are not finite"):
        jaxpg.fit(algo, algo.init(KEY), 10**6)
