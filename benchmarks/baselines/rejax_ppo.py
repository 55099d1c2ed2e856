"""rejax's PPO, given jaxpg's option names as JSON. It runs in rejax's own environment."""

import json
import sys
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


def main(measure: str, updates: int, options: dict[str, Any]) -> None:
    algo = build(options)
    init = jax.jit(algo.init_state)

    @jax.jit
    def train(state: Any) -> Any:
        return jax.lax.fori_loop(0, updates, lambda _, state: algo.train_iteration(state), state)

    @jax.jit
    def returns(state: Any, key: jax.Array) -> jax.Array:
        return evaluate(algo.make_act(state), key, algo.env, algo.env_params, 100, 500)[1]

    if measure == "solve":
        print(json.dumps(time_to_solve(init, train, returns, patience=1)))
        return
    state = jax.block_until_ready(init(jax.random.key(0)))
    print("ready", flush=True)
    for _ in sys.stdin:  # a line asks for one turn, so that the two sides can alternate
        jax.block_until_ready(train(state))
        print("done", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3]))
