"""The steps per second of REINFORCE and of PPO on CartPole. Run alone, it prints both as JSON."""

import json

import jax

import jaxpg
from benchmarks.workloads import Workload, steps_of
from jaxpg.bench.timing import race


def reinforce_rate(num_envs: int, policy: str = "128") -> float:
    workload = Workload(num_envs, policy=policy, updates=max(16_384 // num_envs, 1))
    return workload.measure({"jaxpg": workload.jaxpg()}, rounds=9)["jaxpg"]["rate"]


def ppo_rate(num_envs: int) -> float:
    algo = jaxpg.ppo("CartPole-v1", num_envs=num_envs)
    state, updates = algo.init(jax.random.key(0)), max(8192 // num_envs, 1)
    result = race({"jaxpg": lambda: algo.train(state, updates)[1]}, rounds=9)["jaxpg"]
    return steps_of(result["result"]) / result["seconds"]


if __name__ == "__main__":
    print(json.dumps({"REINFORCE, 256": reinforce_rate(256) / 1e6, "PPO, 64": ppo_rate(64) / 1e6}))
