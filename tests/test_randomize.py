"""Physics that are drawn anew for each episode."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax import wrappers
from gymnax.environments import environment, spaces
from probes import Probe, ProbeState, assert_close, assert_same_state
from scipy import stats

import jaxpg
from jaxpg import rollout
from jaxpg.cli import main
from jaxpg.cli.settings import physics

KEY = jax.random.key(0)


@struct.dataclass
class Prizes(environment.EnvParams):
    max_steps_in_episode: int = 3
    prize: float = 1.0
    level: int = 0
    reach: float = 1.0
    unread: float = 0.0


class Revealing(Probe):
    """Shows its parameters and the action that arrived, and pays the prize."""

    default_params = Prizes()

    def __init__(self):
        self.observations = spaces.Box(-9, 9, (3,))

    def action_space(self, params):
        return spaces.Box(-params.reach, params.reach, (1,))

    def reset_env(self, key, params):
        return (seen := jnp.array([params.prize, params.level, 0 * params.prize])), ProbeState(
            0, seen
        )

    def step_env(self, key, state, action, params):
        seen = jnp.array([params.prize, params.level, action[0]])
        return seen, ProbeState(state.time + 1, seen), params.prize, False, {}


def revealing():
    return Revealing()


def by_function(key, params):
    prize, level = jax.random.split(key)
    prize, level = jax.random.uniform(prize, (), float, 2, 4), jax.random.randint(level, (), 1, 4)
    return params.replace(prize=prize, level=level, reach=3.0)


class Pushing:
    def apply(self, params, observation):
        return jaxpg.Gaussian(jnp.full(1, 50.0), jnp.zeros(1))


@pytest.mark.parametrize(
    ("env", "randomize"),
    [
        (Revealing(), {"Prize": (2, "4e0"), "level": [1, 3], "reach": (3, 3)}),
        (wrappers.LogWrapper(Revealing()), jax.jit(by_function)),
    ],
)
def test_each_episode_of_each_environment_draws_its_own_and_keeps_them(env, randomize):
    @jax.jit
    def play():
        start = rollout.start(env, KEY, 200, randomize=randomize)
        return rollout.segment(env, Pushing(), None, KEY, start, 6, randomize=randomize)[1]

    played = jax.device_get(play())
    prizes = played.reward.reshape(2, 3, 200)
    assert (prizes == prizes[:, :1]).all()
    assert len(set(prizes[:, 0].ravel())) == 400
    assert stats.kstest(prizes[:, 0].ravel(), "uniform", (2, 2)).pvalue > 0.01
    for seen in played.observation, played.next_observation:
        np.testing.assert_array_equal(seen[..., 0], played.reward)
        assert set(seen[..., 1].ravel()) == {1, 2, 3}
    assert (played.next_observation[..., 2] == 3).all()  # the drawn bound, and not the nominal one


def test_a_traced_range_of_one_value_is_that_parameter_and_keeps_the_kernels():
    def update(**physics):
        algo = jaxpg.reinforce("CartPole-v1", hidden=4, num_envs=8, **physics)
        assert algo.backend == jaxpg.reinforce("CartPole-v1", hidden=4).backend
        return algo.step(algo.init(KEY))[0].opt_state[0].mu

    both = jax.jit(
        lambda x: (update(randomize={"gravity": (x, x)}), update(env_params={"gravity": x}))
    )
    assert_close(*both(30.0))


def test_a_run_keeps_its_ranges_and_eval_draws_or_fixes_them(tmp_path, capsys):
    name, run = "test_randomize:revealing", str(tmp_path)

    def command(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    def returns(*flags):
        result = command("eval", run, "--env", name, *flags)
        return round(result["min"]), round(result["max"])

    small = ["--algo=a2c", "--hidden=2", "--rollout-steps=2", "--num-envs=2", "--backend=reference"]
    command("train", name, "--randomize", "prize=2,4", "--updates=2", "--out", run, *small)
    assert returns() == (6, 12)
    assert returns("--env-params", "PRIZE=5") == (15, 15)
    assert returns("--randomize", "None") == (3, 3)
    algo, state = jaxpg.load(run, env=Revealing())
    assert algo.options.randomize == {"prize": [2, 4]}
    jaxpg.save(tmp_path / "copy", algo, state)
    assert_same_state(jaxpg.load(tmp_path / "copy", env=Revealing())[1], state)
    with pytest.raises(FileExistsError, match="randomize is"):
        jaxpg.save(run, jaxpg.load(run, env=Revealing(), randomize={"prize": (2, 5)})[0], state)


def test_a_function_is_not_stored_and_may_be_given_again_or_left_out(tmp_path):
    algo = jaxpg.reinforce(Revealing(), randomize=by_function, hidden=2, backend="reference")
    jaxpg.save(tmp_path, algo, algo.init(KEY))
    with pytest.raises(ValueError, match=r"load\(directory, randomize=\.\.\.\)"):
        jaxpg.load(tmp_path, env=Revealing())
    for randomize in by_function, None:
        assert (
            jaxpg.load(tmp_path, env=Revealing(), randomize=randomize)[0].options.randomize
            is randomize
        )


@pytest.mark.parametrize(
    "text", ["-5,1e-3", "(-5, .001)", "-5:1E-3", "-5..0.001", "-5-0.001", "-5 to 1e-3"]
)
def test_a_range_is_read_as_people_type_it(text):
    assert physics(None, [f"Force-Mag={text}"]) == {"randomize": {"force_mag": (-5, 0.001)}}


@pytest.mark.parametrize(
    ("randomize", "cause"),
    [
        ({"price": (1, 2)}, "unknown env_params field 'price'"),
        ({"prize": 3}, "must be a pair"),
        ({"prize": (2, 1)}, "2 is above 1"),
        ({"prize": (0, np.inf)}, "must be finite"),
        ({"unread": (0, 1)}, "no effect on unread"),
        ({"max_steps_in_episode": (1, 3)}, "cannot draw max_steps_in_episode"),
        (lambda key, params: params.replace(max_steps_in_episode=9), "cannot draw max_steps"),
        (lambda key, params: {"prize": 2.0}, "must return env_params"),
        ("prize", "must be a dict"),
    ],
)
def test_what_cannot_be_drawn_is_refused_with_the_cause(randomize, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        jaxpg.reinforce(Revealing(), randomize=randomize)


def test_a_size_cannot_be_drawn():
    env = Revealing()
    env.action_space = lambda params: spaces.Box(-1, 1, jnp.zeros(params.level + 1).shape)
    with pytest.raises(TypeError, match="uses as a size"):
        jaxpg.reinforce(env, randomize={"level": (1, 3)})


def test_a_parameter_is_not_both_drawn_and_fixed():
    with pytest.raises(ValueError, match="given twice"):
        physics(["gravity=5"], ["gravity=1,2"])
    with pytest.raises(ValueError, match="given twice"):
        jaxpg.sweep("CartPole-v1", {"env_params.gravity": [1, 2]}, randomize={"gravity": (1, 2)})
