"""rejax's PPO, given jaxpg's option names as JSON. It runs in rejax's own environment."""

import json
import statistics
import sys
import time
from typing import Any

import jax
import rejax
from rejax.evaluate import evaluate

from benchmarks.solving import time_to_solve


def build(options: dict[str, Any]) -> Any:
    return rejax.PPO.create(
        env=options["env"],
        num_envs=options["num_envs"],
        num_steps=options["rollout_steps"],
        num_epochs=options["epochs"],
        num_minibatches=options["minibatches"],
        learning_rate=options["learning_rate"],
        gamma=options.get("gamma", 0.99),
        gae_lambda=options.get("gae_lambda", 0.95),
        clip_eps=options.get("clip", 0.2),
        ent_coef=options.get("entropy_coef", 0.0),
        max_grad_norm=0.5,
        normalize_observations=options.get("normalize_observations", False),
        normalize_rewards=options.get("scale_rewards", False),
        agent_kwargs={
            "activation": options.get("activation", "tanh"),
            "hidden_layer_sizes": tuple(options["hidden"]),
        },
    )


def main(measure: str, updates: int, options: dict[str, Any]) -> dict[str, float]:
    algo = build(options)
    init = jax.jit(algo.init_state)

    @jax.jit
    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, updates, lambda _, state: algo.train_iteration(state), state)

    @jax.jit
    def returns(state: Any, key: jax.Array) -> jax.Array:
        return evaluate(algo.make_act(state), key, algo.env, algo.env_params, 100, 500)[1]

    if measure == "solve":
        return {"seconds": time_to_solve(init, train, returns, patience=1)}
    state, times = init(jax.random.key(0)), []
    for _ in range(4):
        start = time.perf_counter()
        jax.block_until_ready(train(state))
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times[1:])
    return {"seconds": seconds, "compile": times[0] - seconds}


if __name__ == "__main__":
    json.dump(main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])), sys.stdout)
