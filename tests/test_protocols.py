"""Environments, models and distributions that follow the protocols, and inherit from nothing."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import spaces
from jax.scipy import stats
from probes import assert_same_state, bandit

import jaxpg
from jaxpg import rollout
from jaxpg.cli import main
from jaxpg.envs import Box, Discrete, TimeStep, from_functions

KEY = jax.random.key(0)
BACKENDS = "reference", "xla"


class Matching:
    """Naming the label that is shown pays 1. It never ends by itself."""

    action_space, observation_space, max_steps = Discrete(3), {"label": Discrete(3)}, 4

    def reset(self, key):
        label = jax.random.randint(key, (), 0, 3)
        return {"label": label}, label

    def step(self, key, state, action):
        return TimeStep(*self.reset(key), reward=action == state, terminated=False)


def matching():
    return Matching()


def variant(**changes):
    env = Matching()
    vars(env).update(changes)
    return env


@pytest.mark.parametrize("name", ["reinforce", "a2c", "ppo"])
def test_an_environment_of_the_protocol_is_limited_restarted_and_learned(name):
    algo = getattr(jaxpg, name)(env := Matching(), hidden=(8,), learning_rate=0.03)
    state, metrics = algo.train(algo.init(KEY), 60)
    assert (metrics.episode_length == 4).all()
    assert algo.evaluate(state, KEY, greedy=True).mean() == 4
    assert (algo.env, algo.env_params) == (env, None)


def test_its_limit_truncates_and_its_own_flags_are_kept():
    def step(key, state, action):
        return TimeStep(jnp.ones(1) * (state + 1), state + 1, 0.0, state == 8, state == 5)

    def reset(key):
        first = 4 * jax.random.randint(key, (), 0, 3)
        return jnp.ones(1) * first, first

    env = SimpleNamespace(action_space=spaces.Discrete(2), max_steps=3, reset=reset, step=step)
    policy = nn.Dense(2)
    params, where = policy.init(KEY, jnp.ones(1)), rollout.start(env, KEY, 4)
    _, played = jax.jit(lambda: rollout.segment(env, policy, params, KEY, where, 30))()
    reached = np.asarray(played.next_observation[..., 0])
    assert set(reached[played.truncated]) == {3, 6}
    assert set(reached[played.terminated]) == {9}
    assert set(reached[~played.terminated & ~played.truncated]) == {1, 2, 5}


@pytest.mark.parametrize(
    ("env", "env_params"),
    [(variant(max_steps=10**12), None), ("CartPole-v1", {"max_steps_in_episode": 1e12})],
)
def test_a_long_limit_costs_a2c_and_ppo_nothing(env, env_params):
    algo = jaxpg.ppo(env, env_params=env_params, hidden=2, backend="reference")
    returns = jax.eval_shape(lambda: algo.evaluate(algo.step(algo.init(KEY))[0], KEY, 5))
    assert returns.shape == (5,)
    assert algo.batch_bytes < 1e6


def test_its_runs_are_saved_loaded_swept_and_trained_from_the_command_line(tmp_path, capsys):
    algo = jaxpg.a2c(Matching(), hidden=(4,), rollout_steps=3)
    state = jaxpg.fit(algo, algo.init(KEY), 2, out=tmp_path / "python")
    assert_same_state(jaxpg.load(tmp_path / "python", env=Matching())[1], state)
    assert len(jaxpg.sweep(Matching(), {"gamma": [0.5, 1]}, seeds=1, updates=1).members) == 2
    name, run = "test_protocols:matching", str(tmp_path / "command")
    assert main(["train", name, "--updates=2", "--devices=1", "--out", run]) == 0
    assert main(["eval", run, "--env", name]) == 0
    assert main(["render", run, "--env", name]) != 0
    assert f"there is no picture for {name}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (SimpleNamespace(action_space=Discrete(2)), {}, "it has no max_steps"),
        (Matching, {}, "pass an instance"),
        (Matching(), {"env_params": {"gravity": 1}}, "env_params is for gymnax"),
        (variant(max_steps=0), {}, "max_steps must be a whole number"),
        (variant(action_space=3), {}, "unsupported action space"),
        (variant(reset=lambda key: jnp.zeros(2)), {}, r"pair \(observation, state\)"),
        (variant(step=lambda *_: (0, 0, 0, 0)), {}, "must return a jaxpg.envs.TimeStep"),
        (
            from_functions(Matching().reset, lambda *_: (0,) * 5, Discrete(2), 3),
            {},
            "gave 5 values",
        ),
        (Matching(), {"randomize": {"gravity": (1, 2)}}, "draw its physics in its reset"),
    ],
)
def test_what_breaks_the_environment_protocol_is_named(env, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxpg.reinforce(env, **options)


class Logistic(NamedTuple):
    location: jax.Array

    def sample(self, key):
        return self.location + jax.random.logistic(key, self.location.shape)

    def log_prob(self, action):
        return stats.logistic.logpdf(action, self.location).sum()

    def entropy(self):
        return 2.0 * self.location.size

    def mode(self):
        return self.location


class Located(nn.Module):
    kind: type = Logistic

    @nn.compact
    def __call__(self, observation):
        return self.kind(self.param("location", nn.initializers.zeros, (2,)))


def sloped():
    """Its expected reward has the gradient (1, -2) in the location."""
    return bandit(lambda action: action[0] - 2 * action[1], Box(-99, 99, (2,)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_users_own_distribution_gives_the_exact_gradient(backend):
    options = {"num_envs": 200_000, "optimizer": optax.sgd(1.0), "backend": backend}
    algo = jaxpg.reinforce(sloped(), policy=Located(), **options)
    state, metrics = algo.step(algo.init(KEY))
    np.testing.assert_allclose(algo.act(state, KEY, [1.0], greedy=True), [1, -2], atol=0.03)
    assert metrics.entropy == 4
    assert isinstance(algo.distribution(state, [1.0]), Logistic)


@pytest.mark.parametrize("name", ["a2c", "ppo"])
def test_a_users_own_distribution_trains_with_a_critic(name):
    algo = getattr(jaxpg, name)(sloped(), policy=Located(), learning_rate=0.05, hidden=(4,))
    state, _ = algo.train(algo.init(KEY), 10)
    assert algo.evaluate(state, KEY, greedy=True).mean() > 1


class Unsummed(Logistic):
    def log_prob(self, action):
        return stats.logistic.logpdf(action, self.location)


@dataclass
class Opaque:
    location: jax.Array
    sample, log_prob, entropy, mode = (
        Logistic.sample,
        Logistic.log_prob,
        Logistic.entropy,
        Logistic.mode,
    )


class Unfinished(NamedTuple):
    location: jax.Array
    sample, log_prob = Logistic.sample, Logistic.log_prob


@pytest.mark.parametrize(
    ("env", "kind", "message"),
    [
        (sloped(), Unsummed, r"Unsummed.log_prob must give the shape \(\)"),
        (sloped(), Opaque, "Opaque must be a pytree"),
        (sloped(), Unfinished, "Unfinished has no entropy"),
        (Matching(), Logistic, r"Logistic.sample must give the shape \(\)"),
    ],
)
def test_what_breaks_the_distribution_protocol_is_named(env, kind, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxpg.reinforce(env, policy=Located(kind))


class Counting:
    """It remembers how many steps it has taken, gives that as its value, and acts on it."""

    def init(self, key, observation):
        return jnp.float32(50)

    def initial_memory(self):
        return {"steps": jnp.int32(0)}

    def predict(self, params, memory, observation):
        steps = memory["steps"]
        choices = jaxpg.Categorical(params * jax.nn.one_hot(steps % 3, 3))
        return jaxpg.Prediction({"steps": steps + 1}, choices, 1.0 * steps)


@pytest.mark.parametrize("backend", BACKENDS)
def test_rollouts_carry_memory_clear_it_at_each_start_and_record_values(backend):
    model, params = Counting(), jnp.float32(50)
    played = rollout.episodes(Matching(), model, params, KEY, 2, backend=backend)
    np.testing.assert_array_equal(played.action.T, [[0, 1, 2, 0]] * 2)

    where, values = rollout.start(Matching(), KEY, 2, memory=model.initial_memory()), []
    play = jax.jit(lambda x: rollout.segment(Matching(), model, params, KEY, x, 5, backend=backend))
    for _ in range(2):
        where, played = play(where)
        values += played.value[:, 1].tolist()
    assert values == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]


def test_a_segment_needs_the_first_memory():
    with pytest.raises(ValueError, match="policy has memory"):
        rollout.segment(Matching(), Counting(), 1.0, KEY, rollout.start(Matching(), KEY, 2), 3)


@dataclass
class Tabulated:
    """A policy or critic with no Flax in it."""

    parts: tuple[str, ...]

    def init(self, key, observation):
        return jnp.zeros((3, 3))

    def initial_memory(self):
        return None

    def predict(self, params, memory, observation):
        row = params[observation["label"]]
        parts = {"distribution": jaxpg.Categorical(row), "value": row[0]}
        return jaxpg.Prediction(**{name: parts[name] for name in self.parts})


def test_models_without_memory_train_as_policy_and_critic():
    policy, critic = Tabulated(("distribution",)), Tabulated(("value",))
    algo = jaxpg.ppo(Matching(), policy=policy, critic=critic, learning_rate=0.05, gamma=0.5)
    state, _ = algo.train(algo.init(KEY), 40)
    np.testing.assert_array_equal(state.params.argmax(1), [0, 1, 2])
    np.testing.assert_allclose(state.critic_params[:, 0], 2, atol=0.1)  # 1 + 1/2 + 1/4 + ...


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": Tabulated(("value",))}, "must predict a jaxpg.Distribution"),
        ({"critic": Tabulated(("distribution",))}, "critic must predict a value"),
    ],
)
def test_a_model_that_lacks_its_part_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxpg.a2c(Matching(), **options)
