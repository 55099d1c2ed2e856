"""Draws the documentation's charts: gradient variance, the riddle, and the headline."""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxpg
from benchmarks.harness import ROOT
from jaxpg import games
from jaxpg.cli import figures, riddle

_IMAGES = ROOT / "docs" / "images"
_ESTIMATORS = {
    "trajectory, no baseline": {"returns": "trajectory", "baseline": "none"},
    "trajectory, leave-one-out": {"returns": "trajectory"},
    "to go, no baseline": {"baseline": "none"},
    "to go, leave-one-out (default)": {},
    "to go, learned value": {"baseline": "value"},
    "to go, normalised per batch (biased)": {"baseline": "none", "normalize": "batch"},
    "to go, normalised per episode (biased)": {"baseline": "none", "normalize": "episode"},
    "to go, leave-one-out, gamma 0.99 (biased)": {"gamma": 0.99},
}


def _bars(values: dict[str, float], x_label: str, title: str, name: str, form: str) -> None:
    (axes,) = figures.new_chart(x_label, "", title=title)
    bars = axes.barh(list(values), list(values.values()), color=figures.COLOURS[0])
    axes.bar_label(bars, fmt=form, padding=3)
    axes.set(xmargin=0.15, yinverted=True)
    axes.grid(False, axis="y")
    figures.save_figure(axes, _IMAGES / name)


def _noise_to_signal(params: dict, options: dict) -> float:
    """The variance of one update's gradient, over the square of its mean."""
    key, options = jax.random.key(1), {"num_envs": 16, "gamma": 1, "entropy_coef": 0} | options
    algo = jaxpg.reinforce("CartPole-v1", optimizer=optax.sgd(1.0), **options)
    state = algo.init(key, params)
    if algo.critic is not None:  # fitted to this policy first
        rates = {"learning_rate": 0, "critic_learning_rate": 0.03}
        fitting = jaxpg.reinforce("CartPole-v1", **rates | options)
        fitted, _ = fitting.train(fitting.init(key, params), 1500)
        state = state.replace(critic_params=fitted.critic_params)

    def gradient(key: jax.Array) -> jax.Array:
        moved, _ = algo.step(state.replace(key=key))
        return ravel_pytree(moved.params)[0] - ravel_pytree(params)[0]

    samples = np.float64(jax.lax.map(gradient, jax.random.split(key, 3000)))
    variance = samples.var(0).sum()
    return variance / ((samples.mean(0) ** 2).sum() - variance / len(samples))


def variance() -> None:
    algo = jaxpg.reinforce("CartPole-v1", entropy_coef=0)
    state, metrics = algo.train(algo.init(jax.random.key(0)), 6)
    title = f"CartPole at a return of {metrics.episode_return[-1]:.0f}, 16 episodes"
    ratios = {name: _noise_to_signal(state.params, x) for name, x in _ESTIMATORS.items()}
    print(ratios)
    _bars(ratios, "gradient variance / squared mean", title, "variance.png", "%.2f")


def self_play() -> None:
    payoff, runs = games.ruby_riddle().payoff, {}
    for label, options in {
        "default": {},
        "vanilla, exact": {"method": "vanilla"},
        "vanilla, sampled": {"method": "vanilla", "gradient": "sampled"},
    }.items():
        algo = games.self_play(payoff, **options)
        runs[label] = algo.train(algo.init(jax.random.key(0)), 1500)[1]
    riddle.draw(runs, _IMAGES / "riddle.png")


def headline(results: Path) -> None:
    data = json.loads(results.read_text())
    python = data["Training on full-length episodes, from Python"][2]
    split = data["Beside plain JAX on two devices, 256 environments"][0]
    rates = {
        "jaxpg": python["jaxpg M steps/s"],
        "plain JAX, two devices": split["plain M steps/s"],
        "plain JAX, one device": python["plain M steps/s"],
        "PyTorch, textbook": data["The textbook recipe in PyTorch"][0]["steps/s"] / 1e6,
    }
    title = "REINFORCE on CartPole, two CPU cores"
    _bars(rates, "million training steps per second", title, "headline.png", "%.3g")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from python -m benchmarks.cpu --json FILE")
    headline(parser.parse_args().results)
    variance()
    self_play()
