"""Sweeps on the command line, and the charts that compare runs."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from probes import assert_refused, coin

import jaxpg
from jaxpg.cli import curves, series
from jaxpg.runs import log
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.sweep_directory import SweepDirectory
from jaxpg.sweeps.grid import Grid


def test_an_axis_applies_to_the_algorithms_that_have_it():
    axes = {"clip": [0.1, 0.2], "algo": ["PPO", "reinforce"]}
    grid = Grid.of(coin(), None, axes, 1, {"epochs": 2})
    settings = [{"algo": "ppo", "clip": 0.1}, {"algo": "ppo", "clip": 0.2}, {"algo": "reinforce"}]
    assert grid.settings == settings
    assert grid.programs() == [([0, 1], ["clip"]), ([2], [])]
    assert [x.options for x in grid.presets.values()] == [{"epochs": 2}, {}]
    with pytest.raises(ValueError, match="a list of presets"):
        jaxpg.sweep(jaxpg.preset("CartPole-v1"), axes)


def test_a_sweep_that_is_stopped_keeps_its_members_and_continues(run, result, monkeypatch):
    monkeypatch.setattr("jaxpg.backends.devices.members_to_keep_busy", lambda *_: 4)
    grid = "--grid", "algo=reinforce,A2C", "Learning-Rate=0,3e-2", "--seeds", 3, "--solved", 0.9
    small = "--num-envs 4 --hidden 5 --rollout-steps 2 --updates 40 --backend reference --devices 1"
    command, own = ("sweep", "probes:coin", *grid, *small.split()), ("--env", "probes:coin")
    write, written = SweepDirectory.write, []

    def stopping_after_one(directory, group, outcome):
        write(directory, group, outcome)
        written.append(group)
        if len(written) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(SweepDirectory, "write", stopping_after_one)
    status, _, err = run(*command, "--keep", 0, 1, 4, "--out", "grid")
    assert status == 130
    assert "jaxpg resume grid --env probes:coin" in err
    assert run("plot", "grid", "--y", "entropy")[0] == 0
    assert_refused(run(*command, "--gamma", 0.5, "--out", "grid"), "gamma of reinforce is 0.99")
    assert_refused(run("train", "--out", "grid"), "holds a sweep")
    assert_refused(run("resume", "grid"), "--env module:function")
    swept = result("resume", "grid", *own, "--devices", 1)
    assert written == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9, 10, 11]]

    solved = {(row["algo"], row["learning_rate"]): row["solved"] for row in swept["ranking"]}
    assert solved == {(algo, x): x > 0 for algo in ("reinforce", "a2c") for x in (0, 0.03)}
    with Path("grid/members.csv").open() as file:
        assert [row["seed"] for row in csv.DictReader(file)] == list("012" * 4)
    assert result("eval", "grid/member-4", *own)["mean_return"] > 0.9
    # One of those that were read back, against the same seed trained alone.
    result("train", "--config", "grid/member-1", *own, "--out", "alone")
    alone, member = (log.read(Path(x, "metrics.csv")) for x in ("alone", "grid/member-1"))
    np.testing.assert_allclose(member["grad_norm"], alone["grad_norm"], rtol=1e-4, atol=1e-6)

    Path("grid/ranking.csv").write_text("my notes")
    Path("grid/groups/9.npz").write_bytes(Path("grid/groups/9.npz").read_bytes()[:-99])
    assert result(*command, "--out", "grid") == swept
    assert written[4:] == [[9, 10, 11]]
    assert Path("grid/ranking.csv").read_text() == "my notes"

    runs = ["grid/member-0", "grid/member-1", "grid/member-4", "alone"]
    found = series.of_runs([*map(RunDirectory, runs)], separate=False)
    labels = [("learning_rate=0.0", 2), ("grid/member-4", 1), ("alone", 1)]
    assert [(each.label, len(each.logs)) for each in found] == labels
    assert len(series.of_runs([*map(RunDirectory, runs)], separate=True)) == 4
    Path("curves.png").write_text("mine")
    assert run("plot", *runs)[1] == "Wrote curves-2.png.\n"
    assert run("plot", "grid", "--out", "grid.svg")[0] == 0
    assert "algo=a2c, learning_rate=0.03 (3 seeds)" in Path("grid.svg").read_text("utf-8")
    shutil.rmtree("grid/groups")
    assert_refused(run("plot", "grid"), "no member has finished")


def test_the_mean_of_seeds_stops_with_the_shortest_and_its_interval_covers_the_truth():
    lines = [(np.array([0, 4.0]), np.array([0, 4.0])), (np.array([1, 3.0]), np.array([3, 9.0]))]
    where, mean, ends = curves.mean_and_interval(lines)
    assert (where.tolist(), mean.tolist(), ends.tolist()) == ([1, 3], [2, 6], [[1, 3], [3, 9]])
    noise = np.random.default_rng(0).normal(size=(20, 300))
    low, high = curves.mean_and_interval([(np.arange(300), y) for y in noise])[2]
    assert 0.88 < np.mean((low < 0) & (high > 0)) < 0.98


def test_a_long_run_is_binned_with_each_episode_counted_once():
    metrics = {
        "update": np.arange(1.0, 901),
        "episodes": np.tile([1, 0, 3], 300),
        "episode_return": np.tile([0, np.nan, 4], 300),
    }
    where, means = curves.curve(metrics, "update", "episode_return")
    assert (where.tolist(), means.tolist()) == (list(range(3, 901, 3)), [3] * 300)
