"""The commands, called in this process. Those that need a real one are in test_crashes.py."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from probes import assert_refused, assert_same_state

import jaxpg
from jaxpg.runs import log, pictures

SMALL = "--num-envs", 4, "--hidden", 5


def test_train_then_every_command_that_it_suggests(run, result, tmp_path):
    status, out, err = run("train", "--target-return", 475)
    assert status == 0
    assert "steps/s" in err
    directory = tmp_path / "runs" / "CartPole-v1-reinforce-1"
    stopped = log.read(directory / "metrics.csv")["update"][-1]
    assert stopped < 60
    suggestions = [line.split()[1:] for line in out.splitlines() if line.startswith("  jaxpg")]
    assert [run(*words)[0] for words in suggestions] == [0] * 4

    scores = result("eval", directory, "--episodes", "1e2", "--greedy")
    assert scores["updates"] == 2 * stopped
    assert 475 <= scores["interval"][0] <= scores["mean_return"] <= scores["interval"][1]
    with Image.open(directory / "episode.gif") as gif:
        assert gif.n_frames > 400
        assert (0, 114, 178) in {colour for _, colour in gif.convert("RGB").getcolors()}
    with Image.open(directory / "curve.png") as curve:
        assert (0, 114, 178) in {colour for _, colour in curve.convert("RGB").getcolors(10**6)}
    assert_refused(run("train", "--out", directory), "already holds a run")
    assert_refused(run("resume", directory, "--updates", 3), "total to reach")


def test_resume_equals_an_uninterrupted_run(result, run, tmp_path):
    common = "train", "pendulum-V1", "--algo", "A2C", "--learning-rate", "1e-3", *SMALL
    whole = result(*common, "--devices", 2, "--updates", 30, "--out", "~/déjà vu")
    result(*common, "--devices", 2, "--updates", 13, "--out", "parts", "--tensorboard")
    parts = result("resume", "parts", "--updates", 30)
    assert_same_state(jaxpg.load("parts")[1], jaxpg.load(tmp_path / "déjà vu")[1])
    for name in "mean_return", "env_steps", "devices":
        assert parts[name] == whole[name]
    logs = [log.read(tmp_path / name / "metrics.csv") for name in ("parts", "déjà vu")]
    np.testing.assert_equal(*({**columns, "seconds": 0} for columns in logs))
    assert (np.diff(logs[0]["seconds"]) > 0).all()
    events = b"".join(path.read_bytes() for path in (tmp_path / "parts/tensorboard").iterdir())
    assert events.count(b"grad_norm") >= 20
    assert run("plot", "parts", "~/déjà vu", "--x", "Seconds", "--out", "both.svg")[0] == 0
    assert "déjà vu" in (tmp_path / "both.svg").read_text("utf-8")


def test_riddle(result, run, tmp_path):
    solved = result("riddle", "--plot", "riddle.png")
    assert solved["value"] == pytest.approx(16, abs=1e-3)
    assert solved["nash_conv"] < 1e-3
    assert solved["best_guess"] == [8, 8, 8]
    assert (tmp_path / "riddle.png").exists()
    assert "(3, 3, 3)" in run("riddle", "--rubies", 9, "--minimum", 3, "--gap", 0)[1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train cartpol", "did you mean 'CartPole-v1'"),
        ("train nowhere:make", "cannot import"),
        ("train --gamma 2", "gamma"),
        ("train --updates 0", "--updates"),
        ("train --num-envs 2.5", "num_envs"),
        ("train --num-envs 1e9", "memory"),
        ("train --hidden 1e6,1e6", "hidden=(1000000, 1000000)"),
        ("train --initial-std 1", "initial_std has no effect"),
        ("train --epochs 2", "it is for ppo"),
        ("train --env-params gravity", "NAME=VALUE"),
        ("train --devices 3", "multiple of 3"),
        ("train --bogus", "--bogus"),
        ("eval nowhere", "is not a run"),
        ("resume nowhere", "is not a run"),
        ("render nowhere --out a.mp4", "must end in .gif"),
        ("sweep --grid gamma=", "NAME=VALUE"),
        ("sweep --grid gamma=1 --gamma 0.5", "given twice"),
        ("sweep --grid algo=ppo,dqn", "unknown algo 'dqn'"),
        ("sweep --grid algo=a2c,reinforce --epochs 2", "it is for ppo"),
        ("sweep --seeds 1e9", "the limit is 10,000"),
        ("sweep --seeds 1e4 --grid gamma=.1,.2,.3,.4 num_envs=1,2,3", "the limit is 100,000"),
        ("sweep --seeds 1e4 --updates 1e8", "half of the memory"),
        ("sweep --keep 8", "0 to 7"),
        ("train --policy net", "module:function"),
        ("train --policy probes:table", "called with no arguments"),
        ("train --policy probes:small_policy --hidden 3", "hidden has no effect"),
        ("train --policy elsewhere/probes.py:small_policy", "probes is already"),
        ("train --start-from nowhere", "is not a run"),
        ("train --eval-every 0", "--eval-every"),
        ("export nowhere", "is not a run"),
        ("game nowhere.csv", "cannot read nowhere.csv"),
        ("riddle --gap 29", "no placement"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(run, tmp_path, words, cause):
    assert_refused(run(*words.split()), cause)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "words",
    [
        "sweep --updates 1e6 --out taken",
        "sweep --updates 1e6 --out taken/below",
        r"sweep --updates 1e6 --out back\slash",
        "sweep --updates 1e6",
        "train --updates 1e6 --out taken/below",
        "export anywhere --out taken/policy.onnx",
        "riddle --updates 1e8 --plot taken/riddle.png",
        "riddle --updates 1e8 --plot folder.png",
    ],
)
def test_an_output_that_cannot_be_written_is_refused_before_any_work(run, tmp_path, words):
    for name in "taken", "runs":
        (tmp_path / name).write_text("mine")
    (tmp_path / "folder.png").mkdir()
    assert_refused(run(*words.split()), "cannot write")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.png", "runs", "taken"]


@pytest.mark.parametrize(
    ("name", "shape"),
    [("Pendulum-v1", (3,)), ("Acrobot-v1", (6,)), ("MountainCar-v0", (2,)), ("Own", (10, 10, 4))],
)
def test_pictures_show_the_observation(name, shape):
    first, second = np.random.default_rng(0).uniform(-0.5, 0.5, (2, *shape))
    paint = pictures.painter(name, first)
    assert paint(first).image.tobytes() != paint(second).image.tobytes()


def test_help_does_not_import_jax():
    program = """
import sys
from jaxpg.cli import main
for command in "train resume eval render plot export sweep game riddle".split():
    assert main([command, "--help"]) == 0
assert "jax" not in sys.modules
"""
    shown = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert b"--learning-rate" in shown.stdout
