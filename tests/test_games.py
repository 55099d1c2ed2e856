"""Matrix games and the riddle, against closed forms and a linear program."""

import itertools
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from benchmarks.games import linear_program
from jaxpg import games

KEY = jax.random.key(0)
RIDDLE = games.ruby_riddle()
ROCK_PAPER_SCISSORS = [[0, -1, 1], [1, 0, -1], [-1, 1, 0]]
UNEVEN = [[4, 1], [1, 2]]


def solve(payoff, steps, **options):
    algo = games.self_play(payoff, **options)
    state, _ = algo.train(algo.init(KEY), steps)
    return state, algo.evaluate(state)


def probabilities(state):
    return [special.softmax(np.float64(x), -1) for x in (state.row_logits, state.column_logits)]


def test_the_riddle_has_its_known_size_payoff_and_value():
    payoff, guesses, placements = RIDDLE
    assert payoff.shape == (27_000, 48)
    assert len({tuple(sorted(boxes)) for boxes in placements.tolist()}) == 9
    assert payoff[guesses.tolist().index([13, 10, 4]), placements.tolist().index([15, 6, 9])] == 17
    assert linear_program(payoff)[0] == pytest.approx(16)
    assert guesses[payoff.min(1) >= 16].tolist() == [[8, 8, 8]]


@given(minimum=st.integers(0, 2), gap=st.integers(0, 3), spare=st.integers(1, 3))
def test_any_riddle_follows_its_rules(minimum, gap, spare):
    rubies = 3 * minimum + gap + spare
    payoff, guesses, placements = games.ruby_riddle(rubies, minimum, gap)
    allowed = [
        list(boxes)
        for boxes in itertools.product(range(minimum, rubies + 1), repeat=3)
        if sum(boxes) == rubies and any(a - b == gap for a, b in itertools.permutations(boxes, 2))
    ]
    assert placements.tolist() == allowed
    assert len(np.unique(guesses, axis=0)) == rubies**3
    np.testing.assert_array_equal(
        payoff, (guesses[:, None] * (guesses[:, None] <= placements)).sum(2)
    )


def test_the_default_solves_the_riddle():
    state, metrics = solve(RIDDLE.payoff, 300)
    assert metrics.value == pytest.approx(16, abs=1e-3)
    assert metrics.nash_conv < 1e-3
    assert RIDDLE.guesses[state.row_logits.argmax()].tolist() == [8, 8, 8]


@pytest.mark.parametrize(
    ("method", "gradient"),
    [("vanilla", "exact"), ("Vanilla", "sampled"), ("optimistic", "sampled")],
)
def test_the_other_rules_find_the_best_guess(method, gradient):
    state, _ = solve(RIDDLE.payoff, 600, method=method, gradient=gradient)
    assert RIDDLE.guesses[state.row_logits.argmax()].tolist() == [8, 8, 8]


@given(seed=st.integers(0, 2**32 - 1))
def test_the_exact_gradient_equals_autodiff_and_the_closed_form(seed):
    logits, rewards = np.random.default_rng(seed).normal(size=(2, 11)).astype("f4")
    found, probs = games.exact_gradient(logits, rewards), special.softmax(logits)
    by_autodiff = jax.grad(lambda x: jax.nn.softmax(x) @ rewards)(logits)
    np.testing.assert_allclose(found, by_autodiff, atol=1e-6)
    np.testing.assert_allclose(found, probs * (rewards - probs @ rewards), atol=1e-6)


@pytest.mark.parametrize(("gradient", "tolerance"), [("exact", 1e-6), ("sampled", 1e-3)])
def test_a_vanilla_step_follows_each_players_gradient_on_average(gradient, tolerance):
    rng = np.random.default_rng(0)
    payoff, row, column = rng.random((20, 3)), rng.normal(size=20), rng.normal(size=3)
    batch = {"batch_size": 3} if gradient == "sampled" else {}
    algo = games.self_play(
        payoff, method="vanilla", gradient=gradient, optimizer=optax.sgd(1.0), **batch
    )
    moved = jax.vmap(lambda key: algo.step(algo.init(key, row, column))[0])(
        jax.random.split(KEY, 100_000)
    )

    def expected_reward(row, column):
        return jax.nn.softmax(row) @ (payoff / np.ptp(payoff)) @ jax.nn.softmax(column)

    slopes = jax.grad(expected_reward, (0, 1))(row, column)
    np.testing.assert_allclose(
        np.float64(moved.row_logits).mean(0) - row, slopes[0], atol=tolerance
    )
    np.testing.assert_allclose(
        column - np.float64(moved.column_logits).mean(0), slopes[1], atol=tolerance
    )


@pytest.mark.parametrize(
    ("shape", "scale", "offset"), [((30, 30), 1e-3, 1e6), ((7, 19), 1e30, 0), ((30, 2), 1e-30, 0)]
)
def test_scale_and_offset_do_not_matter(shape, scale, offset):
    plain = np.random.default_rng(0).normal(size=shape)
    state, metrics = solve(plain * scale + offset, 20_000)
    (row, column), value, margin = (
        probabilities(state),
        linear_program(plain)[0],
        1e-3 * np.ptp(plain),
    )
    assert (row @ plain).min() > value - margin / 2
    assert (plain @ column).max() < value + margin / 2
    assert metrics.nash_conv < margin * scale


def test_a_batch_of_random_games_converges_under_vmap():
    payoffs = np.random.default_rng(1).random((16, 30, 30))
    states, _ = jax.jit(jax.vmap(lambda payoff: solve(payoff, 20_000)))(payoffs)
    for payoff, row, column in zip(payoffs, *probabilities(states), strict=True):
        assert (payoff @ column).max() - (row @ payoff).min() < 1e-3


def test_solve_reaches_its_tolerance_in_every_one_of_96_random_games(monkeypatch):
    # One program for them all, in place of one for each.
    train = jax.jit(
        lambda payoff, state, count: games.self_play(payoff).train(state, count), static_argnums=2
    )
    init = games.self_play(np.eye(50)).init
    monkeypatch.setattr(
        "jaxpg.games.solving.self_play",
        lambda payoff: SimpleNamespace(init=init, train=partial(train, payoff)),
    )
    for index, payoff in enumerate(np.random.default_rng(0).normal(size=(96, 50, 50))):
        found = games.solve(payoff)
        gap = (payoff @ found.column).max() - (found.row @ payoff).min()
        assert found.converged
        assert found.nash_conv == pytest.approx(gap)
        assert gap <= 1e-3
        if index < 5:
            assert found.value == pytest.approx(linear_program(payoff)[0], abs=gap)


def test_nash_conv_of_rock_paper_scissors():
    algo, rock = games.self_play(ROCK_PAPER_SCISSORS), [0, -np.inf, -np.inf]
    assert algo.evaluate(algo.init(KEY)).nash_conv == 0
    state, metrics = algo.train(algo.init(KEY, rock, rock), 3000)
    assert metrics.nash_conv[0] == 2
    np.testing.assert_allclose(state.strategies(), 1 / 3, atol=1e-3)


def test_uniform_play_does_not_pass_for_an_equilibrium():
    state, metrics = solve(UNEVEN, 2000)
    assert metrics.value == pytest.approx(7 / 4, abs=1e-4)
    np.testing.assert_allclose(state.strategies(), [[0.25, 0.75]] * 2, atol=1e-4)


@pytest.mark.parametrize("method", ["optimistic", "vanilla"])
def test_a_player_learns_the_best_response_to_a_fixed_one(method):
    state, _ = solve(ROCK_PAPER_SCISSORS, 1000, fixed_column=[0.8, 0, 0.2], method=method)
    np.testing.assert_allclose(state.strategies(), [[0, 1, 0], [0.8, 0, 0.2]], atol=0.02)
    assert state.strategies()[1][1] == 0
    state, _ = solve(UNEVEN, 1000, fixed_row=[1, 0], method=method)
    np.testing.assert_allclose(state.strategies(), [[1, 0], [0, 1]], atol=0.02)


def test_learning_rates_may_be_traced():
    def final_gap(rate):
        return solve(UNEVEN, 2000, row_learning_rate=rate, column_learning_rate=rate)[1].nash_conv

    np.testing.assert_allclose(jax.vmap(final_gap)(jnp.array([0, 1.0])), [1, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("payoff", "value"), [([[3, 1, 2]], 1), (np.full((2, 3), 7), 7), (np.eye(2, dtype=bool), 0.5)]
)
def test_degenerate_games_work(payoff, value):
    assert solve(payoff, 200)[1].value == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize(
    ("payoff", "options", "cause"),
    [
        ([1, 2], {}, "non-empty matrix"),
        ([[]], {}, "non-empty matrix"),
        ([[1, 2], [3]], {}, "rows of one length"),
        ([[1j]], {}, "real numbers"),
        ([[1, np.nan]], {}, "finite"),
        ([[-1e39, 1e39]], {}, "too large"),
        (UNEVEN, {"fixed_row": [1, 1]}, "fixed_row must be probabilities"),
        (UNEVEN, {"fixed_column": [1]}, r"fixed_column must have shape \(2,\)"),
        (UNEVEN, {"batch_size": 8}, "batch_size has no effect"),
        (UNEVEN, {"method": "newton"}, "unknown method"),
    ],
)
def test_bad_games_are_refused(payoff, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        games.self_play(payoff, **options)


@pytest.mark.parametrize(
    ("rules", "cause"), [({"gap": 25}, "no placement"), ({"rubies": 10**9}, "too large")]
)
def test_bad_riddles_are_refused(rules, cause):
    with pytest.raises(ValueError, match=cause):
        games.ruby_riddle(**rules)
