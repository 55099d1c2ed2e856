"""What people tune PPO by: diagnostics, schedules, a KL target and a floor under the deviation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import spaces
from probes import (
    Table,
    Tabular,
    assert_close,
    assert_same_state,
    bandit,
    corridor,
    flat,
    random_like,
    table,
)

import jaxpg
from jaxpg.algorithms import optimizers
from jaxpg.algorithms.value_fit import ValueFit
from jaxpg.cli import main
from jaxpg.options import PPOOptions
from jaxpg.runs import log

KEY = jax.random.key(0)


def two_arms(**options):
    env = Tabular(corridor([0]).replace(reward=jnp.array([[-1.0, 1.0], [0, 0]])))
    return jaxpg.ppo(
        env, policy=Table((2, 2)), critic=Table((2,)), rollout_steps=1, minibatches=1, **options
    )


def test_value_diagnostics_equal_numpys_far_from_zero_and_over_devices():
    rng = np.random.default_rng(0)
    targets = rng.normal(1000, 0.5, (2, 30, 7)).astype("f4")
    values = targets + rng.normal(0.3, 0.2, targets.shape).astype("f4")

    def on_a_device(values, targets):
        fit = ValueFit.of(values, targets, "device")
        return fit.diagnostics([x.sum() for x in fit.terms(values, targets)], "device")

    found = jax.jit(jax.vmap(on_a_device, axis_name="device"))(values, targets)
    errors = np.float64(targets - values)
    np.testing.assert_allclose(found["value_loss"], (errors**2).mean() / 2, rtol=1e-4)
    explained = 1 - errors.var() / np.float64(targets).var()
    np.testing.assert_allclose(found["explained_variance"], explained, rtol=1e-3)


def test_reinforces_value_diagnostics_leave_the_padding_out():
    networks = {"policy": Table((4, 2)), "critic": Table((4,))}
    algo = jaxpg.reinforce(Tabular(corridor([1, 2, 4])), baseline="value", gamma=1, **networks)
    _, metrics = algo.step(algo.init(KEY).replace(critic_params=table([7, 4, 0, 9])))
    errors, targets = np.array([0, 2, 4]), np.array([7, 6, 4])
    expected = (errors**2).mean() / 2, 1 - errors.var() / targets.var()
    np.testing.assert_allclose([metrics.value_loss, metrics.explained_variance], expected, 1e-4)


def test_target_kl_stops_after_the_first_step_that_finds_it_passed():
    def update(**options):
        algo = two_arms(clip=9.0, optimizer=optax.sgd(0.1), **options)
        state, metrics = algo.step(algo.init(KEY))
        return flat((state.params, state.critic_params)), metrics.approx_kl

    # Each step parts the logits by about 0.1, so the KL before step n is about (n - 1)**2 / 800.
    for found, expected in zip(update(epochs=9, target_kl=0.008), update(epochs=4), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_schedules_count_updates_even_if_those_end_early():
    def after(updates, before, later):
        return lambda count: jnp.where(count < updates, before, later)

    algo = two_arms(
        learning_rate=after(3, 0.05, 0.0),
        clip=after(1, 9.0, 1e-6),
        entropy_coef=after(4, 0.0, jnp.nan),
        target_kl=1e-6,
        epochs=8,
    )
    _, metrics = algo.train(algo.init(KEY), 5)
    np.testing.assert_array_equal(metrics.approx_kl[:4] > 1e-5, [True, True, True, False])
    np.testing.assert_array_equal(metrics.clip_fraction[:4], [0, 0.5, 0.5, 0])
    np.testing.assert_array_equal(metrics.skipped, [False] * 4 + [True])


@pytest.mark.parametrize("rows", [3, 400])
def test_the_built_in_optimiser_is_optaxs_adam_at_any_size(rows):
    shapes = {"a": np.zeros((rows, 200), "f4"), "b": np.zeros(7, "f4")}
    gradients = [random_like(shapes, seed) for seed in range(2)]

    def last_update(optimizer):
        state = optimizer.update(gradients[0], optimizer.init(shapes))[1]
        return optimizer.update(gradients[1], state)[0]

    ours, _ = optimizers.for_policy_and_critic(PPOOptions(None), 1)
    theirs = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(0.003, eps=1e-5))
    assert_close(*jax.jit(lambda: (last_update(ours), last_update(theirs)))())


def test_diagnostics_reach_the_csv_tensorboard_and_the_plot(tmp_path):
    flags = "--algo ppo --preset none --num-envs 2 --hidden 2 --backend reference --tensorboard"
    assert main(["train", *flags.split(), "--updates", "3", "--out", str(tmp_path / "run")]) == 0
    algo, _ = jaxpg.load(run := tmp_path / "run")
    logged, expected = log.read(run / "metrics.csv"), algo.train(algo.init(KEY), 3)[1]
    events = b"".join(path.read_bytes() for path in (run / "tensorboard").iterdir())
    assert main(["plot", str(run), "--out", str(chart := tmp_path / "all.svg")]) == 0
    for name in log.DIAGNOSTICS:
        np.testing.assert_allclose(logged[name], getattr(expected, name), rtol=1e-3, atol=1e-5)
        assert name.encode() in events
        assert name.replace("_", " ") in chart.read_text()
    assert main(["plot", str(run), "--y", "Approx-KL,entropy", "--out", str(chart)]) == 0
    assert "entropy" in chart.read_text()
    assert "value loss" not in chart.read_text()


def test_a_run_with_a_schedule_asks_for_it_again(tmp_path):
    rate = optax.cosine_decay_schedule(0.01, 10)
    algo = jaxpg.a2c("CartPole-v1", learning_rate=rate, hidden=(), backend="reference")
    jaxpg.save(tmp_path, algo, state := algo.init(KEY))
    with pytest.raises(ValueError, match=r"learning_rate=\.\.\."):
        jaxpg.load(tmp_path)
    assert_same_state(jaxpg.load(tmp_path, learning_rate=rate)[1], state)
    with pytest.raises(ValueError, match="first value of clip must be above 0"):
        jaxpg.ppo("CartPole-v1", clip=optax.constant_schedule(-1))


def test_the_deviation_stops_at_its_floor_and_a_solved_task_stays_solved():
    """With no floor, most seeds end at an edge of the Box, with a return below -20."""
    env = bandit(lambda action: -abs(action[0] - 21), spaces.Box(15.0, 30.0, (1,)), limit=4)
    algo = jaxpg.ppo(env, num_envs=16, rollout_steps=8)
    for seed in range(3):
        state, metrics = algo.train(algo.init(jax.random.key(seed)), 700)
        assert metrics.episode_return[200:].min() > -8
        assert 0.05 - 1e-6 < jnp.exp(state.params["params"]["log_std"]) < 0.06
