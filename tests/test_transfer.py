"""What was learned keeps its meaning in another algorithm, or is refused."""

from functools import cache

import jax
import numpy as np
import pytest
from probes import assert_close, flat

import jaxpg

KEY = jax.random.key(0)
SHARED = {"hidden": (5,), "activation": "tanh", "num_envs": 4, "normalize_observations": True}


@cache
def trained():
    algo = jaxpg.ppo("Pendulum-v1", scale_rewards=True, **SHARED)
    return algo, algo.train(algo.init(KEY), 3)[0]


def test_start_from_takes_what_was_learned_and_nothing_else():
    algo, state = trained()
    again, fresh = algo.init(jax.random.key(1), start_from=state), algo.init(jax.random.key(1))
    for field in "params", "critic_params", "observation_stats", "reward_stats":
        np.testing.assert_array_equal(flat(getattr(again, field)), flat(getattr(state, field)))
    for field in "opt_state", "critic_opt_state", "updates", "env_steps", "actors":
        np.testing.assert_array_equal(flat(getattr(again, field)), flat(getattr(fresh, field)))
    assert again.key == fresh.key


def test_start_from_crosses_algorithms_and_meshes():
    (algo, state), seen = trained(), np.array([1.0, 0, 3])
    other = jaxpg.reinforce("Pendulum-v1", mesh=jax.make_mesh((2,), ("x",)), **SHARED)
    there = other.init(KEY, start_from=state)
    back = algo.init(KEY, start_from=jax.device_get(there))
    assert there.critic_params is None
    for found in other.distribution(there, seen), algo.distribution(back, seen):
        assert_close(found, algo.distribution(state, seen), 1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"normalize_observations": False}, "normalize_observations=True"),
        ({"activation": "relu"}, "activation='tanh'"),
        ({"scale_actions": False}, "scale_actions=True"),
        ({"hidden": (6,)}, "start_from.params must have the shapes"),
    ],
)
def test_start_from_refuses_weights_that_would_mean_something_else(changes, cause):
    with pytest.raises(ValueError, match=cause):
        jaxpg.a2c("Pendulum-v1", **SHARED | changes).init(KEY, start_from=trained()[1])


def test_weights_without_their_statistics_are_refused():
    algo, state = trained()
    with pytest.raises(ValueError, match="start_from=state"):
        algo.init(KEY, state.params)
    with pytest.raises(TypeError, match="use params="):
        algo.init(KEY, start_from=state.params)
    with pytest.raises(ValueError, match="not both"):
        algo.init(KEY, state.params, start_from=state)
