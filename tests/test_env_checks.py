"""Environments that would train wrongly, or fail obscurely, are refused with the cause."""

import sys
from collections import namedtuple
from functools import partial

import gymnasium
import gymnax
import jax
import jax.numpy as jnp
import pytest
from flax import struct
from gymnax import wrappers
from gymnax.environments import environment
from gymnax.wrappers.purerl import GymnaxWrapper
from probes import Probe, bandit

import jaxpg
from jaxpg.cli import main
from jaxpg.env_ids import SUITES
from jaxpg.envs.suites import loading

KEY = jax.random.key(0)
CARTPOLE, CARTPOLE_PARAMS = gymnax.make("CartPole-v1")


@struct.dataclass
class Inheriting(environment.EnvParams):
    prize: float = 1.0


@struct.dataclass
class Declaring(environment.EnvParams):
    max_steps_in_episode: int = 1


def with_defaults(default_params, terminates=lambda action: False):
    kind = type("Own", (Probe,), {"default_params": default_params})
    return kind(lambda key: jnp.ones(1), lambda _, seen, action: (seen, 1.0, terminates(action)))


@pytest.mark.parametrize(
    "env",
    [
        with_defaults(Inheriting()),
        with_defaults(Inheriting(), terminates=lambda action: action == 0),
        with_defaults(environment.Environment.default_params),
        wrappers.LogWrapper(with_defaults(environment.Environment.default_params)),
    ],
)
def test_an_inherited_limit_of_one_is_refused_also_under_jit(env):
    with pytest.raises(ValueError, match="max_steps_in_episode is 1"):
        jax.jit(lambda: jaxpg.ppo(env))()


@pytest.mark.parametrize(
    ("env", "changes"),
    [
        (with_defaults(Inheriting(), terminates=lambda action: True), {}),
        (with_defaults(Inheriting()), {"max_steps_in_episode": 1}),
        (with_defaults(Declaring()), {}),
    ],
)
def test_a_limit_of_one_that_is_meant_is_kept(env, changes, tmp_path):
    algo = jaxpg.reinforce(env, env_params=changes, hidden=(4,))
    jaxpg.save(tmp_path, algo, algo.init(KEY))
    loaded, state = jaxpg.load(tmp_path, env=env)
    assert jaxpg.fit(loaded, state, 1, out=tmp_path).env_steps.total() == 64


def test_no_changes_leave_parameters_that_are_not_a_dataclass_as_they_are():
    env = with_defaults(params := namedtuple("Params", "max_steps_in_episode")(5))
    assert jaxpg.reinforce(env, env_params={}).env_params is params  # as the commands pass it
    with pytest.raises(ValueError, match="no env_params in which to set max_steps"):
        jaxpg.reinforce(env, env_params={"max_steps_in_episode": 3})


class Changing(GymnaxWrapper):
    """Changes observations by one function, and final observations by another."""

    def __init__(self, env, change, change_final=lambda final, ended: final):
        super().__init__(env)
        self.change, self.change_final = change, change_final

    def reset(self, key, params):
        observation, state = self._env.reset(key, params)
        return self.change(observation), state

    def step(self, key, state, action, params):
        observation, state, reward, *flags, info = self._env.step(key, state, action, params)
        final = self.change_final(info["final_observation"], flags[0] | flags[1])
        return self.change(observation), state, reward, *flags, {"final_observation": final}


@pytest.mark.parametrize(
    ("change", "limit"),
    [(lambda x: x * 1.01, 500), (lambda x: x.clip(-2, 2), 500), (lambda x: x[::-1], 1)],
)
def test_a_wrapper_that_forgets_the_final_observation_is_refused(change, limit):
    env = wrappers.LogWrapper(Changing(CARTPOLE, change))

    def update(name, gravity):
        physics = {"gravity": gravity, "max_steps_in_episode": limit}
        algo = getattr(jaxpg, name)(env, env_params=physics)
        return algo.step(algo.init(KEY))

    jax.eval_shape(partial(update, "reinforce"), 9.8)  # which never bootstraps
    with pytest.raises(ValueError, match="final_observation"):
        jax.eval_shape(partial(update, "a2c"), 9.8)


def test_drawn_physics_need_a_final_observation_only_to_bootstrap():
    env, drawn = Changing(CARTPOLE, lambda x: x, lambda *_: None), {"gravity": (5, 15)}
    assert jaxpg.reinforce(env, randomize=drawn).task.ranges
    with pytest.raises(ValueError, match="final_observation"):
        jaxpg.rollout.segment(env, jaxpg.MLP(2), None, KEY, None, 4, randomize=drawn)


def test_a_segment_refuses_such_a_wrapper_too():
    env, policy = Changing(CARTPOLE, lambda x: x + 100), jaxpg.MLP(2)
    with pytest.raises(ValueError, match="final_observation"):
        jaxpg.rollout.segment(env, policy, None, KEY, None, 4)


@pytest.mark.parametrize(
    "change_final", [lambda x, ended: x + 100, lambda x, ended: jnp.where(ended, x + 100, 0)]
)
def test_a_wrapper_that_changes_both_is_bootstrapped_from(change_final):
    env, policy = Changing(CARTPOLE, lambda x: x + 100, change_final), jaxpg.MLP(2, (4,))
    short = {"env_params": {"max_steps_in_episode": 3}}

    @jax.jit
    def play():
        start, params = jaxpg.rollout.start(env, KEY, 2), policy.init(KEY, jnp.zeros(4))
        return jaxpg.rollout.segment(env, policy, params, KEY, start, 6, **short)[1]

    assert abs(play().next_observation - 100).max() < 2


class Undecided(Probe):
    def step_env(self, key, state, action, params):
        return state.seen, state, 1.0, False, {"discount": self.discount(state, params)}


@pytest.mark.parametrize(
    ("env", "env_params", "cause"),
    [
        ("LunarLander-v3", None, "gymnax does not have it.* written in JAX"),
        ("HalfCheetah-v4", None, "gymnax does not have it"),
        ("ALE/Breakout-v5", None, "did you mean 'Breakout-MinAtar'"),
        ("MountainCar-v1", None, "did you mean 'MountainCar-v0'"),
        (gymnasium.make("CartPole-v1"), None, "must be written in JAX"),
        (type(CARTPOLE), None, "pass an instance"),
        (bandit(sum, gymnasium.spaces.Discrete(2)), None, r"gymnasium.*Discrete.* or gymnax\."),
        (Undecided(lambda key: jnp.ones(1), None, 5), None, "does not define is_terminated"),
        (environment.Environment(), None, "does not define action_space"),
        ("jumangi/Snake-v1", None, "did you mean 'jumanji/Snake-v1'"),
        ("CartPole-v1", {"gravity": [5, 10]}, r"env_params.gravity has shape \(2,\).* jax.vmap"),
        ("CartPole-v1", {"x_threshold": jnp.ones(3)}, r"env_params.x_threshold has shape \(3,\)"),
        ("CartPole-v1", CARTPOLE_PARAMS.replace(tau=jnp.ones(2)), "env_params.tau has shape"),
        ("Pendulum-v1", {"max_torque": [1, 2]}, "env_params.max_torque has shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_message_names_the_cause_and_the_way_on(env, env_params, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jaxpg.reinforce(env, env_params=env_params)


@pytest.mark.parametrize("suite", SUITES)
def test_a_missing_suite_gets_the_line_that_installs_it(suite, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, SUITES[suite], None)
    loading.adapter.cache_clear()
    assert main(["train", f"{suite}/any"]) == 1
    assert f"jaxpg[{suite}]: pip install '{suite}>=" in capsys.readouterr().err
