"""REINFORCE workloads that jaxpg and plain JAX run side by side."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import jaxpg
from benchmarks.baselines.plain import PlainReinforce
from benchmarks.solving import time_to_solve
from jaxpg.bench.timing import race
from jaxpg.envs.resolve import as_task

# So small that episodes keep their length while they are timed. Every step is still
# differentiated, and the optimiser still runs.
STILL = 1e-7
AS_PLAIN = {"learning_rate": 0.01, "entropy_coef": 0}  # the settings that plain JAX has


class Own(nn.Module):
    """A 128-unit policy as a user would write it, which jaxpg knows nothing about."""

    outputs: int
    continuous: bool = False

    @nn.compact
    def __call__(self, observation: jax.Array) -> Any:
        hidden = nn.relu(nn.Dense(128)(observation.ravel()))
        outputs = nn.Dense(self.outputs, kernel_init=nn.initializers.normal(0.01))(hidden)
        if not self.continuous:
            return outputs
        return jaxpg.Gaussian(outputs, self.param("log_std", nn.initializers.zeros, self.outputs))


def _policy_options(env: str, policy: str) -> dict[str, Any]:
    """`policy` is "own", or the built-in MLP's widths, like "64x64"."""
    if policy != "own":
        return {"hidden": tuple(map(int, policy.split("x")))}
    task = as_task(env)
    return {"policy": Own(task.action_size, not task.discrete)}


@cache
def trained_params(env: str, policy: str) -> Any:
    """Weights after 150 updates, with which CartPole's episodes all last 500 steps."""
    network = _policy_options(env, "128" if policy == "own" else policy)
    algo = jaxpg.reinforce(env, **network, **AS_PLAIN)
    return jax.device_get(algo.train(algo.init(jax.random.key(0)), 150)[0].params)


def steps_of(metrics: Any) -> int:
    return int(np.asarray(metrics.env_steps, np.int64).sum())


@dataclass(frozen=True)
class Workload:
    num_envs: int
    env: str = "CartPole-v1"
    policy: str = "128"
    trained: bool = True
    updates: int = 1  # per timed call
    loop: bool = False  # `step` in a Python loop, and not `train`
    agents: int = 0  # under `vmap`, if any

    def jaxpg(self, **options: Any) -> jaxpg.Algorithm:
        options |= _policy_options(self.env, self.policy) | AS_PLAIN | {"learning_rate": STILL}
        return jaxpg.reinforce(self.env, num_envs=self.num_envs, **options)

    def plain(self, mesh: Any = None) -> PlainReinforce:
        policy = self.jaxpg(backend="xla").policy
        return PlainReinforce(self.env, policy, self.num_envs, STILL, mesh=mesh)

    def start(self, algo: Any) -> Any:
        params = trained_params(self.env, self.policy) if self.trained else None
        if not self.agents:
            return algo.init(jax.random.key(1), params)
        keys = jax.random.split(jax.random.key(1), self.agents)
        return jax.vmap(lambda key: algo.init(key, params))(keys)

    def contender(self, algo: Any) -> Any:
        """A function of no arguments that does the work, and gives each update's metrics."""
        first = self.start(algo)

        def in_loop() -> Any:
            state, history = first, []
            for _ in range(self.updates):
                state, metrics = algo.step(state)
                history.append(metrics)
            return history, state

        def train(state: Any) -> Any:
            state, metrics = algo.train(state, self.updates)
            return [metrics], state

        train = jax.jit(jax.vmap(train)) if self.agents else train
        return in_loop if self.loop else lambda: train(first)

    def measure(self, algos: dict[str, Any], rounds: int = 5) -> dict[str, dict[str, float]]:
        """Per algorithm: its `rate` in steps per second, `seconds` per update and `compile`."""
        results = race({name: self.contender(algo) for name, algo in algos.items()}, rounds)
        return {
            name: {
                "rate": sum(map(steps_of, result["result"][0])) / result["seconds"],
                "seconds": result["seconds"] / self.updates,
                "compile": result["compile"],
            }
            for name, result in results.items()
        }

    def compare(self, rounds: int = 5) -> dict[str, Any]:
        """One row of a table."""
        ours, plain = self.measure({"jaxpg": self.jaxpg(), "plain": self.plain()}, rounds).values()
        scanned = self.num_envs * max(self.agents, 1) * as_task(self.env).max_steps
        return {
            "policy": self.policy,
            "envs": self.num_envs,
            # Plain JAX has no early exit, so the rest of what it computes is padding.
            "share in episodes": plain["rate"] * plain["seconds"] / scanned,
            "jaxpg M steps/s": ours["rate"] / 1e6,
            "plain M steps/s": plain["rate"] / 1e6,
            "ratio": ours["rate"] / plain["rate"],
            "jaxpg compile s": ours["compile"],
            "plain compile s": plain["compile"],
        }


HEADLINE = Workload(256, updates=8)


def reinforce_solve_seconds(
    num_envs: int, learning_rate: float, backend: str = "auto"
) -> dict[str, Any]:
    ours = jaxpg.reinforce(
        "CartPole-v1",
        num_envs=num_envs,
        learning_rate=learning_rate,
        entropy_coef=0,
        backend=backend,
    )
    plain = PlainReinforce("CartPole-v1", ours.policy, num_envs, learning_rate)
    return {"envs": num_envs, "learning rate": learning_rate} | {
        f"{name} s": time_to_solve(x.init, lambda s, x=x: x.train(s, 2)[0], x.evaluate)
        for name, x in {"jaxpg": ours, "plain": plain}.items()
    }
