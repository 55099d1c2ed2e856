"""PPO with memory or convolutions, beside a plain JAX loop of the same networks."""

from benchmarks.harness import Report
from benchmarks.suites import beside_plain

# Each with the small and the large batch, and about the steps that take the plain loop a second.
_CASES = {
    "GRU": ("CartPole-v1", {"memory": "gru"}, (16, 1024), 30_000),
    "GRU, long": (
        "MetaMaze-misc",
        {"memory": "gru", "rollout_steps": 128, "scale_observations": False},
        (32, 256),
        30_000,
    ),
    "CNN, grid": (
        "Breakout-MinAtar",
        {"encoder": "cnn", "hidden": (128,), "activation": "relu"},
        (16, 512),
        0,
    ),
    "CNN, picture": (
        "Pong-misc",
        {"encoder": "cnn", "hidden": (64,), "activation": "relu"},
        (8, 48),
        0,
    ),
}


def main() -> None:
    report = Report(__doc__)
    report.parser.add_argument("case", nargs="*", help=f"any of {list(_CASES)}")
    for name in report.start().case or _CASES:
        env, options, sizes, steps = _CASES[name]
        report.table(name, [beside_plain(env, steps, num_envs=size, **options) for size in sizes])


if __name__ == "__main__":
    main()
