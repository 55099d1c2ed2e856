import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from probes import assert_close
from scipy import stats

import jaxpg
from jaxpg.sweeps import population, statistics


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=30))
def test_the_interquartile_mean_agrees_with_scipy(scores):
    assert statistics.interquartile_mean(scores) == pytest.approx(
        stats.trim_mean(scores, 0.25), abs=1e-9
    )


def test_the_interval_covers_the_truth_about_as_often_as_it_should():
    samples = np.random.default_rng(0).normal(size=(200, 20))
    intervals = np.array([statistics.bootstrap_interval(scores) for scores in samples])
    assert 0.88 < np.mean((intervals[:, 0] < 0) & (intervals[:, 1] > 0)) < 0.99


@given(members=st.integers(1, 500), devices=st.integers(1, 9), room=st.integers(1, 50))
def test_groups_fit_their_room_and_are_as_few_as_can_be(members, devices, room):
    used, width = population.layout(members, devices, room)
    assert used <= devices
    assert width <= room
    assert -(-members // (used * width)) == -(-members // (devices * room))


def test_a_sweep_ranks_settings_isolates_divergence_and_gives_its_members_back():
    groups, grid = [], {"learning_rate": [0, 1e30, 0.02], "env_params.gravity": [9.0, 10.0]}
    result = jaxpg.sweep(
        "CartPole-v1",
        grid,
        seeds=2,
        updates=30,
        num_envs=32,
        max_bytes=4e6,
        devices=jax.devices()[:2],
        progress=lambda done, total: groups.append(done),
    )
    assert groups == [4, 8, 12]
    rates = [row.setting["learning_rate"] for row in result.ranking]
    assert rates == [0.02, 0.02, 0, 0, 1e30, 1e30]
    assert [row.diverged for row in result.ranking] == [0, 0, 0, 0, 2, 2]
    assert result.ranking[0].iqm > 450
    assert result.ranking[2].solved == 0

    member = result.members[-1]
    algo, state = result.take(member)
    assert (algo.options.learning_rate, algo.env_params.gravity, member.seed) == (0.02, 10, 1)
    assert algo.evaluate(state, jax.random.key(5)).mean() == pytest.approx(
        member.mean_return, rel=0.1
    )
    _, alone = algo.train(algo.init(jax.random.key(1)), 5)
    assert_close(member.metrics.grad_norm[:5], alone.grad_norm, 1e-3)


def test_settings_that_change_shapes_get_a_program_each():
    result = jaxpg.sweep("Catch-bsuite", {"hidden": [3, (4, 5)]}, seeds=1, updates=1)
    assert [len(state.params["params"]) for state in result.states] == [2, 3]


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({"gamma": []}, "gamma has no values"),
        ({"gamma": [0.5, 2]}, "gamma must be finite"),
        ({"gravity": [1]}, "write env_params.gravity"),
        ({"clip": [0.1]}, "no option clip"),
    ],
)
def test_a_bad_grid_is_refused_before_any_training(grid, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        jaxpg.sweep("CartPole-v1", grid)
