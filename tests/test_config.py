"""Where a command's settings come from: flags, files, earlier runs and the user's own code."""

import json
from pathlib import Path

import jax
import numpy as np
import optax
import probes
import pytest
from probes import assert_refused, assert_same_state

import jaxpg
from jaxpg.cli import app, settings
from jaxpg.options import ReinforceOptions
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan, Record

FILE = """\ufeff
env = "cartpole-v1"
algo = "PPO"
Learning-Rate = 1e-3
hidden = [5, 3]
max_grad_norm = "none"
scale_rewards = true
updates = 7
env_params = { gravity = 5, length = 0.6 }
randomize.force_mag = [8, 12]
"""


@pytest.fixture
def parsed(tmp_path):
    """A command's arguments, with `content` as its configuration."""

    def parse(content, command, *flags):
        (path := tmp_path / "my settings.toml").write_text(content, "utf-8")
        return app.parse_args([command, "--config", str(path), *flags])[1].arguments

    return parse


def test_a_file_gives_what_its_flags_give_and_flags_override_it(parsed):
    def chosen(*words):
        arguments = parsed(*words)
        return settings.choose(arguments["env"], arguments["settings"]), arguments["updates"]

    flags = (
        "cartpole-v1 --algo ppo --learning-rate 0.001 --hidden 5,3 --max-grad-norm none "
        "--updates 7 --scale-rewards --env-params gravity=5 length=0.6 --randomize force_mag=8,12"
    )
    assert chosen(FILE, "train") == chosen("", "train", *flags.split())
    flags = "--hidden 9 --updates 2 --no-scale-rewards --env-params Gravity=7 force_mag=3"
    preset, updates = chosen(FILE, "train", *flags.split())
    assert (preset.options["hidden"], preset.options["scale_rewards"], updates) == ((9,), False, 2)
    assert preset.options["env_params"] == {"gravity": 7, "length": 0.6, "force_mag": 3}
    assert "randomize" not in preset.options
    assert parsed("keep_best = true", "train", "--no-keep-best")["keep_best"] is False


def test_a_grid_and_flags_override_each_other_from_the_command_line(parsed):
    grid = "[grid]\ngamma = [0.5, 1]\nepochs = [1, 2]\nenv_params.masspole = [1, 2]\nchannels = 4\n"
    arguments = parsed(
        FILE + grid, "sweep", "--grid", "hidden=2,3x4", "channels=2", "--epochs", "3"
    )
    assert settings.parse_grid(arguments["grid"], arguments["settings"]) == {
        "hidden": [(2,), (3, 4)],
        "channels": [2],
        "gamma": [0.5, 1],
        "env_params.masspole": [1, 2],
    }
    arguments = parsed("grid.hidden = [[2, 3], 4, []]", "sweep")
    assert settings.parse_grid(arguments["grid"], None) == {"hidden": [(2, 3), (4,), ()]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("lerning_rate = 1", "did you mean 'learning_rate'"),
        ("seeds = 3", "only for jaxpg sweep"),
        ("[ppo]\nclip = 1", "ppo is a table"),
        ("gamma = 1\nGamma = 0", "given twice"),
        ("gamma = 0,5", "line 1"),
        ("gamma = [0.5, 1]", "gamma must be a single number"),
        ("updates = 2.5", "updates"),
        ("algo = ''", "algo is empty"),
        pytest.param("#" * 11_000_000, "limit of 10 MB", id="large"),
    ],
)
def test_a_bad_file_gets_one_line(run, content, cause):
    Path("bad.toml").write_text(content)
    assert_refused(run("train", "--config", "bad.toml"), cause)


def test_a_run_is_repeated_and_started_from(run, result):
    own = "--policy", f"{probes.__file__}:small_policy", "--critic", "probes:small_critic"
    flags = "--algo a2c --num-envs 4 --rollout-steps 8 --normalize-observations --scale-rewards"
    physics = "--env-params", "gravity=5", "--randomize", "force_mag=8,12", "--backend", "xla"
    result("train", *flags.split(), *own, *physics, "--seed", 3, "--updates", 6, "--out", "first")
    assert_refused(run("train", "--config", "first/run.json"), "--policy module:function --critic")
    assert_refused(run("resume", "first", *own[:2]), "critic (probes:small_critic)")
    assert_refused(run("eval", "first"), "--policy module:function")
    result("train", "--config", "first/run.json", *own, "--out", "again")
    assert Path("first/run.json").read_text() == Path("again/run.json").read_text()
    first, again = (RunDirectory(name).read_checkpoint() for name in ("first", "again"))
    np.testing.assert_equal(first, again)

    changes = "--env-params force_mag=9 --learning-rate 0 --critic-learning-rate 0 --updates 1"
    result("train", "--start-from", "first", *own, *changes.split(), "--out", "tuned")
    tuned, record = RunDirectory("tuned").read_checkpoint(), RunDirectory("tuned").read_record()
    for name in (x for x in first if x.startswith(("params", "critic_params"))):
        np.testing.assert_array_equal(tuned[name], first[name])
    assert (tuned["observation_stats.0.count"] == 7 * 4 * 8).all()
    assert (tuned["updates"], record.plan.start_update, record.randomize) == (1, 6, {})
    assert (record.env_params["gravity"], record.env_params["force_mag"]) == (5, 9)

    start = "train", "--start-from", "first", *own
    assert_refused(run(*start, "--no-normalize-observations"), "would mean something else")
    assert_refused(run(*start[:3], "probes:coin", *own), "cannot start from first")
    for checkpoint in Path("tuned/checkpoints").iterdir():  # as if it was killed before its first
        checkpoint.rename(checkpoint.with_name(f"lost-{checkpoint.name}"))
    assert_refused(run("resume", "tuned", *own), "no intact checkpoint")


def test_another_algorithm_starts_with_only_the_networks_options(tmp_path):
    algo = jaxpg.ppo("CartPole-v1", hidden=(3,), gamma=0.5, env_params={"gravity": 5.0})
    record = Record.of(algo, Plan())
    preset = settings.choose(None, settings.Settings(algo="reinforce"), source=record)
    options = settings.options_of(preset)
    assert (options.hidden, options.activation, options.gamma) == ((3,), "tanh", 0.99)
    assert options.env_params["gravity"] == 5


def test_an_own_environment_keeps_its_physics_however_its_module_is_spelled():
    options = ReinforceOptions.defaults()
    record = Record("reinforce", "mine:make", options, {"wind": 2}, ["env"], Plan())
    assert settings.choose("src/mine.py:make", None, record).options["env_params"] == {"wind": 2}
    assert "env_params" not in settings.choose("mine:other", None, record).options


def test_own_code_is_imported_only_when_it_is_named_again(run, result):
    own = "--env", "probes:coin", "--policy", "probes:small_policy"
    status, out, _ = run("train", *own, "--num-envs", 4, "--updates", 90, "--out", "own")
    assert status == 0
    assert_refused(run("eval", "own"), "--env module:function --policy module:function")
    assert_refused(run("eval", "own", *own, "--critic", "a:b"), "this one has none")
    assert f"jaxpg eval own {' '.join(own)}" in out
    assert result("eval", "own", *own)["mean_return"] > 0.7
    assert_refused(run("render", "own", *own), "there is no picture")
    assert result("resume", "own", *own, "--updates", 91)["updates"] == 91
    assert json.loads(Path("own/run.json").read_text())["networks"] == {"policy": own[-1]}


def test_a_policy_is_played_without_what_only_trained_it(run, result):
    algo = jaxpg.a2c("Catch-bsuite", hidden=(), optimizer=optax.sgd(0.1), backend="reference")
    jaxpg.save("mine", algo, state := algo.init(jax.random.key(0)))
    expected = algo.evaluate(state, jax.random.key(0), 100).mean()
    assert result("eval", "mine")["mean_return"] == pytest.approx(expected)
    assert_refused(run("train", "--config", "mine"), "your own optimizer: repeat it from Python")


def test_options_that_serve_the_critic_are_loaded_beside_an_own_policy(tmp_path):
    policy = jaxpg.MLP(2, ())
    algo = jaxpg.reinforce("CartPole-v1", policy=policy, baseline="value", hidden=(3,))
    jaxpg.save(tmp_path, algo, state := algo.init(jax.random.key(0)))
    assert_same_state(jaxpg.load(tmp_path, policy=policy)[1], state)
