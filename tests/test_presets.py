import gymnax
import jax
import optax
import pytest

import jaxpg
from jaxpg import presets
from jaxpg.options import ALGORITHMS


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_preset_is_valid(algo):
    for env, entry in presets.table()["environments"].items():
        if algo in presets.tuned_algorithms(env):
            preset = jaxpg.preset(env.lower(), algo.upper())
            assert (preset.env, preset.updates) == (env, entry[algo]["updates"])
            # test_suites.py builds the others.
            assert "/" in env or preset.build(backend="reference").name == algo


def test_ppo_is_tuned_for_all_of_gymnax_that_needs_no_download():
    untuned = [env for env in gymnax.registered_envs if "ppo" not in presets.tuned_algorithms(env)]
    assert untuned == ["MNISTBandit-bsuite"]


@pytest.mark.parametrize(
    ("env", "algo"),
    [
        ("CartPole-v1", "ppo"),
        ("CartPole-v1", "a2c"),
        ("Acrobot-v1", "reinforce"),
        ("MountainCarContinuous-v0", "ppo"),
    ],
)
def test_a_preset_solves_its_task(env, algo):
    preset, key = jaxpg.preset(env, algo), jax.random.key(1000)
    built = preset.build()
    state, _ = built.train(built.init(key), preset.updates)
    assert built.evaluate(state, key).mean() >= preset.solved


def test_overrides_win_and_drop_the_options_that_they_make_moot():
    algo = jaxpg.preset("Acrobot-v1", "ppo").build(num_envs=8, optimizer=optax.sgd(0.1))
    assert (algo.options.num_envs, algo.options.decay_updates, algo.options.epochs) == (8, None, 3)


def test_an_untuned_environment_gets_the_defaults():
    assert jaxpg.preset("Snake-misc", "a2c").options == {}
