"""PPO on the suites, beside a plain JAX loop with the same networks and options."""

from typing import Any

import jax

import jaxpg
from benchmarks.baselines.plain_ppo import PlainPPO
from benchmarks.baselines.plain_recurrent_ppo import PlainRecurrentPPO
from benchmarks.harness import Report
from jaxpg.bench.timing import race
from jaxpg.envs.resolve import canonical_id

# Each with about the steps that take the plain loop a second.
_ENVS = {
    "jumanji/Snake-v1": 50_000,
    "jumanji/Knapsack-v1": 100_000,
    "navix/Navix-Empty-5x5-v0": 50_000,
    "playground/CartpoleBalance": 100_000,
    "craftax/Craftax-Classic-Symbolic-v1": 2_000,
}


def beside_plain(env: str, steps: int, num_envs: int, **options: Any) -> dict[str, Any]:
    """One row of a table. Each turn takes about `steps` steps."""
    algo = jaxpg.ppo(env, num_envs=num_envs, entropy_coef=0.01, **options)
    plain = PlainRecurrentPPO(algo) if "memory" in options else PlainPPO(algo)
    batch = num_envs * algo.options.rollout_steps
    updates, state = max(1, steps // batch), algo.init(jax.random.key(0))
    theirs = plain.init(jax.random.PRNGKey(0), (state.params, state.critic_params))
    sides = {
        "jaxpg": lambda: algo.train(state, updates),
        "plain": lambda: plain.train(theirs, updates),
    }
    ours, others = race(sides, rounds=3).values()
    return {
        "environment": env,
        "envs": num_envs,
        "rollout": "XLA" if "the rollout" in algo.backend.reason else algo.backend.name,
        "jaxpg k steps/s": updates * batch / ours["seconds"] / 1e3,
        "plain k steps/s": updates * batch / others["seconds"] / 1e3,
        "ratio": others["seconds"] / ours["seconds"],
        "jaxpg compile s": ours["compile"],
        "plain compile s": others["compile"],
    }


def main() -> None:
    report = Report(__doc__)
    report.parser.add_argument("env", nargs="*", default=list(_ENVS))
    report.parser.add_argument("--num-envs", nargs="+", type=int, default=[32, 512])
    arguments = report.start()
    for env in map(canonical_id, arguments.env):
        report.table(env, [beside_plain(env, _ENVS.get(env, 0), n) for n in arguments.num_envs])


if __name__ == "__main__":
    main()
