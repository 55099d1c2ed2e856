"""`jaxpg riddle`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxpg.cli import figures, output
from jaxpg.cli.arguments import ChartPath, Count, Json, OptionalCount, OptionalReal, Seed, Whole

_LINES = 9


def draw(runs: Mapping[str, Any], path: Path) -> None:
    """Chart the value and NashConv of each named run's metrics."""
    value, gap = figures.new_chart("steps", "value (rubies)", "NashConv (rubies)")
    for label, metrics in runs.items():
        value.plot(metrics.value, label=label)
        gap.semilogy(metrics.nash_conv)
    figures.save_figure(value, path)


def _likeliest(actions: Any, probs: Any) -> list[dict[str, Any]]:
    ranked = (-probs).argsort(stable=True)
    likely = ranked[: max(1, (probs >= 1e-4).sum())]
    return [{"boxes": actions[i].tolist(), "probability": float(probs[i])} for i in likely]


def _print_strategy(title: str, strategy: list[dict[str, Any]], any_order: bool) -> None:
    shares: dict[tuple[int, ...], float] = {}
    for entry in strategy:
        boxes = tuple(sorted(entry["boxes"]) if any_order else entry["boxes"])
        shares[boxes] = shares.get(boxes, 0) + entry["probability"]
    shown = sorted(shares.items(), key=lambda item: -item[1])[:_LINES]
    print(title)
    for boxes, share in shown:
        print(f"  {boxes!s:<13}{share:8.2%}")
    if (rest := 1 - sum(share for _, share in shown)) >= 1e-3:
        print(f"  {'all others':<13}{rest:8.2%}")


def riddle(
    *,
    rubies: Count = 30,
    minimum: Whole = 2,
    gap: Whole = 6,
    gradient: str = "exact",
    method: str = "optimistic",
    updates: Count = 1000,
    batch_size: OptionalCount = None,
    guesser_learning_rate: OptionalReal = None,
    placer_learning_rate: OptionalReal = None,
    seed: Seed = 0,
    plot: ChartPath = None,
    json: Json = False,
) -> None:
    """Solve the ruby riddle by self-play.

    Args:
        rubies: How many the placer splits among three boxes.
        minimum: The fewest in any box.
        gap: One box holds exactly this many more than another.
        gradient: exact, or sampled from a batch of plays.
        method: optimistic, which converges, or vanilla, the plain policy gradient.
        updates: Steps of self-play.
        batch_size: Plays per sampled gradient. Default: 4096.
        guesser_learning_rate: Default: 1, or 0.03 for vanilla.
        placer_learning_rate: Default: 1, or 0.005 for vanilla.
        seed: Seeds the sampled plays.
        plot: Draw the value and NashConv over time in this file.
    """
    import jax

    from jaxpg import games

    game = games.ruby_riddle(rubies, minimum, gap)
    algo = games.self_play(
        game.payoff,
        gradient=gradient,
        method=method,
        batch_size=batch_size,
        row_learning_rate=guesser_learning_rate,
        column_learning_rate=placer_learning_rate,
    )
    state, history = algo.train(algo.init(jax.random.key(seed)), updates)
    final, strategies = jax.device_get(
        (algo.evaluate(state), jax.jit(games.GameState.strategies)(state))
    )
    guesser, placer = map(_likeliest, (game.guesses, game.placements), strategies)
    if json:
        output.print_json(
            {
                "value": final.value,
                "nash_conv": final.nash_conv,
                "best_guess": guesser[0]["boxes"],
                "guesser_guarantee": final.row_guarantee,
                "placer_guarantee": final.column_guarantee,
                "guesser": guesser,
                "placer": placer,
            }
        )
    else:
        _print_strategy("The guesser writes", guesser, any_order=False)
        _print_strategy("The placer hides (all orders of the boxes together)", placer, True)
        print(f"Value     {final.value:.4f} rubies")
        print(f"Guesser   wins at least {final.row_guarantee:.4f}")
        print(f"Placer    loses at most {final.column_guarantee:.4f}")
        print(f"NashConv  {final.nash_conv:.2g}")
    if plot:
        draw({f"{method}, {gradient}".lower(): history}, plot)
