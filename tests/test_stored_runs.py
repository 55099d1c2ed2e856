"""Runs from earlier releases, and runs opened with other settings."""

import json
import shutil
from functools import cache
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from probes import assert_same_state, flat, pictures

import jaxpg
from jaxpg.cli import main
from jaxpg.options import ALGORITHMS
from jaxpg.runs import checkpoints, log, migrations
from jaxpg.runs.directory import RunDirectory

KEY = jax.random.key(0)
FIXTURES = Path(__file__).parent / "fixtures"


def copy_of(name, folder):
    return shutil.copytree(FIXTURES / name, folder / name)


def edit_record(run, edit):
    record = json.loads((run / "run.json").read_text())
    edit(record)
    (run / "run.json").write_text(json.dumps(record))


def test_the_first_format_opens_with_its_statistics_and_trains_on(tmp_path):
    run = copy_of("format-1", tmp_path)
    expected = json.loads((run / "expected.json").read_text())
    algo, state = jaxpg.load(run)
    assert (algo.name, state.updates, int(state.env_steps)) == ("ppo", 40, expected["env_steps"])
    assert (algo.options.adam_epsilon, algo.options.entropy_coef) == (1e-8, 0)
    found = algo.distribution(state, np.array(expected["observation"])).probs()
    np.testing.assert_allclose(found, expected["probs"], rtol=1e-4)
    np.testing.assert_array_equal(state.observation_stats[0].count, [expected["env_steps"]] * 4)
    jaxpg.fit(algo, state, 2, out=run)
    assert log.read(run / "metrics.csv")["update"].tolist() == list(range(1, 43))


@pytest.mark.parametrize("name", ["format-1-continuous", "format-1-bytes", "format-2-ppo"])
def test_a_stored_run_acts_and_resumes_as_it_did_when_written(name, tmp_path):
    run, key = copy_of(name, tmp_path), jax.random.key(7)
    expected = json.loads((run / "expected.json").read_text())
    own = {"env": pictures()} if name.endswith("bytes") else {}
    algo, state = jaxpg.load(run, **own)
    seen = algo.env.reset(key, algo.env_params)[0]
    np.testing.assert_allclose(flat(algo.distribution(state, seen)), expected["outputs"], 1e-5)
    np.testing.assert_allclose(algo.act(state, key, seen), expected["action"], 1e-5)
    np.testing.assert_allclose(algo.evaluate(state, key, 4), expected["returns"], 1e-2)

    jaxpg.fit(algo, state, 2, out=run)
    assert main(["resume", str(run), "--updates=15", *["--env=probes:pictures"] * len(own)]) == 0
    algo, state = jaxpg.load(run, **own)
    found = flat(algo.distribution(state, seen))
    np.testing.assert_allclose(found, expected["outputs_3_updates_later"], 1e-2)


def test_the_first_format_cannot_slip_into_the_new_units(tmp_path):
    run = FIXTURES / "format-1-continuous"
    _, state = jaxpg.load(run)
    algo = jaxpg.reinforce("Pendulum-v1", hidden=(6,))
    for misuse in (
        lambda: algo.act(state, KEY, np.zeros(3)),
        lambda: algo.step(state),
        lambda: algo.init(KEY, start_from=state),
        lambda: jaxpg.save(tmp_path, algo, state),
    ):
        with pytest.raises(ValueError, match="trained with scale_actions=False"):
            misuse()
    with pytest.raises(ValueError, match="scale_actions cannot be changed"):
        jaxpg.load(run, scale_actions=True)


def test_every_option_that_the_first_format_lacks_has_its_earlier_behaviour():
    records = [json.loads(path.read_text()) for path in FIXTURES.glob("format-1*/run.json")]
    assert {record["algo"] for record in records} == set(ALGORITHMS)
    for record in records:
        added = ALGORITHMS[record["algo"]].declarations().keys() - record["options"].keys()
        assert added <= migrations.EARLIER_BEHAVIOUR.keys()


def test_a_script_continues_its_old_run_despite_new_options_and_another_backend(tmp_path):
    run = copy_of("format-1", tmp_path)
    edit_record(run, lambda record: record["options"].update(backend="fused"))
    options = {"hidden": (6,), "learning_rate": 0.01, "decay_updates": 80, "gae_lambda": 0.95}
    algo = jaxpg.ppo(
        "CartPole-v1", num_envs=8, normalize_observations=True, scale_rewards=True, **options
    )
    assert jaxpg.fit(algo, jaxpg.load(run)[1], 1, out=run).updates == 41


@cache
def small():
    algo = jaxpg.ppo("CartPole-v1", num_envs=4, hidden=(4,), rollout_steps=4, scale_rewards=True)
    return algo, algo.train(algo.init(KEY), 2)[0]


def test_a_run_that_lacks_an_option_a_metric_and_a_field_opens_and_continues(tmp_path):
    algo, state = small()
    jaxpg.save(tmp_path, algo, state)
    edit_record(tmp_path, lambda x: (x["options"].pop("clip"), x["env_params"].pop("tau")))
    (tmp_path / "metrics.csv").write_text("update,episode_return\n1,10\n2,20\n")
    shutil.rmtree(tmp_path / "checkpoints")
    arrays = checkpoints.to_arrays(state.replace(reward_stats=None))
    RunDirectory(tmp_path).write_checkpoint(arrays)

    _, loaded = jaxpg.load(tmp_path)
    assert_same_state(loaded, state.replace(reward_stats=algo.init(KEY).reward_stats))
    jaxpg.fit(algo, loaded, 1, out=tmp_path)
    metrics = log.read(tmp_path / "metrics.csv")
    assert metrics["episode_return"][:2].tolist() == [10, 20]
    assert np.isnan(metrics["entropy"]).tolist() == [True, True, False]


@pytest.mark.parametrize(
    "overrides",
    [
        {"decay_updates": 100, "max_grad_norm": None},
        {"num_envs": 8, "rollout_steps": 2, "scale_rewards": False},
    ],
)
def test_overrides_load_and_keep_the_weights_and_adams_moments(tmp_path, overrides):
    algo, saved = small()
    jaxpg.save(tmp_path, algo, saved)
    algo, state = jaxpg.load(tmp_path, **overrides)
    for field in "params", "critic_params", "opt_state", "critic_opt_state":
        found, wanted = (flat(getattr(x, field)) for x in (state, saved))
        np.testing.assert_array_equal(found[: len(wanted)], wanted)
    assert {int(x) for x in jax.tree.leaves(state.opt_state) if x.ndim == 0} == {2 * 16}
    after, metrics = algo.step(state)
    assert (after.updates, metrics.env_steps, metrics.skipped) == (3, 16, False)


def test_a_critic_and_an_own_optimizer_can_be_added_on_loading():
    overrides = {"baseline": "value", "optimizer": optax.rmsprop(0.01)}
    algo, state = jaxpg.load(FIXTURES / "format-1-continuous", **overrides)
    assert not flat(state.opt_state).any()
    assert jax.eval_shape(algo.step, state)[0].critic_params


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"normalize_observations": False}, "normalize_observations cannot be changed"),
        ({"hidden": (7,)}, "does not fit"),
        ({"hidden": (6, 2)}, "does not fit"),
        ({"initial_std": 1.0}, "initial_std has no effect"),
    ],
)
def test_overrides_that_cannot_hold_are_refused(overrides, cause):
    with pytest.raises(ValueError, match=cause):
        jaxpg.load(FIXTURES / "format-1", **overrides)
