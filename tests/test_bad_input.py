"""Bad settings fail when the algorithm is built, with an error that names them."""

import flax.linen as nn
import gymnax
import jax
import numpy as np
import optax
import pytest
from gymnax.environments import spaces
from probes import bandit

import jaxpg

BATCH_NORM = nn.Sequential([nn.BatchNorm(use_running_average=False), nn.Dense(2)])


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("reinforce", {"env": "cartpol"}, "did you mean 'CartPole-v1'"),
        ("reinforce", {"env": gymnax.make("CartPole-v1")}, "gymnax.make returns the pair"),
        ("reinforce", {"env": bandit(sum, spaces.Dict({"a": spaces.Discrete(2)}))}, "action space"),
        ("reinforce", {"policy": nn.Dense(3)}, "policy output does not fit"),
        ("reinforce", {"env": "Pendulum-v1", "policy": nn.Dense(1)}, "jaxpg.Gaussian"),
        ("reinforce", {"policy": BATCH_NORM}, "mutable state"),
        ("reinforce", {"policy": nn.Sequential([nn.GRUCell(2)])}, "recurrent"),
        ("reinforce", {"num_envs": 0}, "num_envs must be a whole number"),
        ("reinforce", {"num_envs": 2.5}, "num_envs must be a whole number"),
        ("reinforce", {"num_envs": 10**9}, "num_envs=1000000000 .* memory"),
        ("reinforce", {"hidden": (8, 0)}, "hidden"),
        ("reinforce", {"gamma": 1.01}, r"gamma must be finite and in \[0, 1\]"),
        ("reinforce", {"learning_rate": np.nan}, "learning_rate"),
        ("reinforce", {"horizon": 501}, "raise env_params.max_steps_in_episode"),
        ("reinforce", {"baseline": "mean"}, "unknown baseline"),
        ("reinforce", {"env_params": {"gravty": 1}}, "did you mean 'gravity'"),
        ("reinforce", {"learning_rte": 1}, "did you mean learning_rate"),
        ("reinforce", {"epochs": 2}, "reinforce has no option epochs; it is for ppo"),
        ("reinforce", {"critic": nn.Dense(1)}, "critic has no effect"),
        ("reinforce", {"policy": nn.Dense(2), "hidden": (8,)}, "hidden has no effect"),
        (
            "reinforce",
            {"optimizer": optax.sgd(1), "learning_rate": 1},
            "learning_rate has no effect",
        ),
        ("reinforce", {"mesh": jax.make_mesh((3,), ("x",))}, "num_envs=64 .* multiple of 3"),
        ("ppo", {"optimizer": optax.sgd(1), "max_grad_norm": 0.5}, "max_grad_norm has no effect"),
        ("reinforce", {"policy": nn.Dense(2), "hidden": (128,)}, "hidden has no effect"),
        ("reinforce", {"initial_std": 1.0}, "initial_std has no effect"),
        ("reinforce", {"scale_actions": True}, "scale_actions has no effect"),
        ("reinforce", {"scale_observations": True}, "scale_observations has no effect"),
        ("a2c", {"horizon": 9}, "a2c has no option horizon"),
        ("a2c", {"critic": nn.Dense(2)}, "critic must return one number"),
        ("a2c", {"backend": "fused", "hidden": (99, 99)}, "fused"),
        ("ppo", {"minibatches": 7}, "minibatches=7 does not divide"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_setting_is_named(name, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        getattr(jaxpg, name)(**{"env": "CartPole-v1"} | options)


def test_a_tracer_where_a_size_is_needed_is_named():
    with pytest.raises(TypeError, match="num_envs sets array sizes"):
        jax.jit(lambda size: jaxpg.reinforce("CartPole-v1", num_envs=size))(8)


def test_bad_arguments_to_the_functions_are_named():
    algo, key = jaxpg.reinforce("CartPole-v1"), jax.random.key(0)
    state = jax.eval_shape(algo.init, key)
    with pytest.raises(ValueError, match="num_updates"):
        algo.train(state, 0)
    with pytest.raises(TypeError, match=r"jax\.random\.key"):
        algo.init(0)
    with pytest.raises(ValueError, match=r"observation must have the shapes \(4,\)"):
        jax.eval_shape(algo.act, state, key, np.zeros((8, 4)))
    with pytest.raises(ValueError, match="params must have the shapes"):
        algo.init(key, {"params": {}})
