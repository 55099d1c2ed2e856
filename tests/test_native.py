"""The native back end: when it is taken, what it leaves to XLA, and its threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import Probe, assert_close, random_params

import jaxpg
from jaxpg import gradient, returns, rollout
from jaxpg.backends.cpu import machine

pytestmark = pytest.mark.native
KEY = jax.random.key(0)


def kernels_in(algo):
    return algo.step.lower(jax.eval_shape(algo.init, KEY)).as_text().count("custom_call @jaxpg_")


def one_update(algo):
    state, metrics = jax.jit(lambda: algo.step(algo.init(KEY)))()
    return state.params, metrics.grad_norm, metrics.entropy


def test_an_environment_that_it_cannot_compile_still_gets_the_native_gradient():
    def move(key, seen, action):
        return jax.lax.top_k(jnp.cos(seen + action), 3)[0], seen[0] * action, False

    env = Probe(lambda key: jax.random.normal(key, (3,)), move, limit=4)
    auto, plain = (jaxpg.reinforce(env, hidden=(5,), backend=x) for x in ("auto", "reference"))
    assert auto.backend == ("native", "the rollout runs on XLA, as it has the operation top_k")
    assert kernels_in(auto) == 2  # the returns and the gradient
    assert_close(one_update(auto), one_update(plain))
    with pytest.raises(ValueError, match=r'"native" cannot serve.*top_k'):
        rollout.episodes(env, auto.policy, auto.init(KEY).params, KEY, 2, backend="native")


class Convolutional(nn.Module):
    outputs: int = 2

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.outputs)(nn.Conv(2, 2, feature_group_count=2)(x.reshape(2, 2)).ravel())


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"hidden": (512, 512)}, "a wide layer"), ({"policy": Convolutional()}, "in groups")],
)
def test_wide_layers_and_grouped_convolutions_stay_on_xla(options, cause):
    algo = jaxpg.reinforce("CartPole-v1", **options)
    assert algo.backend.name == "xla"
    assert cause in algo.backend.reason
    with pytest.raises(ValueError, match=f'"native" cannot serve.*{cause}'):
        jaxpg.reinforce("CartPole-v1", backend="native", **options)


def test_a_critic_on_xla_trains_beside_a_native_policy():
    options = {"critic": Convolutional(1), "hidden": (5,), "num_envs": 4, "epochs": 1}
    auto, plain = (jaxpg.ppo("CartPole-v1", backend=x, **options) for x in ("auto", "reference"))
    assert auto.backend.reason.startswith("the critic's gradient runs on XLA")
    assert_close(one_update(auto), one_update(plain))


def test_an_untested_platform_takes_xla(monkeypatch):
    monkeypatch.setattr(machine.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(machine, "host", machine.host.__wrapped__)
    assert jaxpg.reinforce("CartPole-v1").backend.name == "xla"
    with pytest.raises(ValueError, match="x86-64"):
        jaxpg.reinforce("CartPole-v1", backend="native")


@pytest.mark.parametrize(
    ("env", "num_envs"), [("Acrobot-v1", 3), ("Breakout-MinAtar", 7), ("Snake-misc", 37)]
)
def test_real_environments_play_as_on_the_reference(env, num_envs):
    algo = jaxpg.a2c(env, hidden=(20, 17), backend="reference")

    def play(backend):
        start = rollout.start(env, KEY, num_envs)
        params = random_params(algo.policy, start.observation[0])
        return rollout.segment(env, algo.policy, params, KEY, start, 25, backend=backend)

    found, expected = jax.jit(lambda: (play("native"), play("reference")))()
    np.testing.assert_array_equal(found[1].action, expected[1].action)
    assert_close(found, expected)


def test_arrays_that_do_not_match_are_not_read():
    batch = jnp.ones((3, 5)), jnp.ones((3, 4))
    for samples, mask in (batch, None), (batch[0], batch[1] > 0):
        with pytest.raises(ValueError, match="a batch of"):
            gradient.summed_gradient(lambda w, _: w, 1.0, samples, mask, backend="native")


def test_nested_populations_give_exactly_what_their_members_give():
    terms = np.random.default_rng(0).normal(size=(3, 9, 40)).astype("f4")
    discounts = np.float32([0.5, 0.9])

    def sums(terms, discount):
        return returns.discounted_sums(terms, discount, backend="native")

    found = jax.vmap(jax.vmap(sums, (0, None)), (None, 0))(terms, discounts)
    np.testing.assert_array_equal(found, [[sums(x, d) for x in terms] for d in discounts])


def test_it_runs_with_jit_turned_off():
    with jax.disable_jit():
        found = returns.discounted_sums(jnp.ones((3, 1)), 0.5, backend="native")
    assert found.ravel().tolist() == [1.75, 1.5, 1]


def test_an_exported_update_needs_no_kernel():
    algo = jaxpg.ppo("CartPole-v1", num_envs=3, hidden=(4,), rollout_steps=8, epochs=1)

    @jax.jit
    def update():
        state, metrics = algo.step(algo.init(KEY))
        return state.params, metrics.grad_norm, algo.evaluate(state, KEY, 3)

    exported = jax.export.export(update)()
    assert "custom_call @jaxpg_" not in exported.mlir_module()
    assert_close(exported.call(), update())


TRAINING = """
import hashlib, os, sys
os.sched_setaffinity(0, map(int, sys.argv[1:]))
import jax, jaxpg
keys = jax.random.split(jax.random.key(0), 3)
ppo, reinforce = jaxpg.ppo("Pendulum-v1", num_envs=70), jaxpg.reinforce("CartPole-v1", num_envs=99)
population = jax.jit(jax.vmap(lambda key: reinforce.train(reinforce.init(key), 8)))
for state, _ in jax.jit(lambda: ppo.train(ppo.init(keys[0]), 4))(), population(keys):
    print(hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(state.params))).hexdigest())
"""


def test_the_number_of_threads_changes_no_bit():
    cores = list(map(str, os.sched_getaffinity(0)))
    if len(cores) == 1:
        pytest.skip("needs two cores")
    one, all_ = (
        subprocess.check_output([sys.executable, "-c", TRAINING, *some], timeout=200)
        for some in (cores[:1], cores)
    )
    assert one == all_
    assert len(one.split()) == 2


def test_more_callers_than_threads_all_finish_with_the_same_result():
    algo = jaxpg.ppo("CartPole-v1", hidden=(16, 16))
    state = algo.init(KEY)

    def train(number):
        own = jax.device_put(state, jax.devices()[number % jax.device_count() // 2])
        return [np.asarray(algo.step(own)[1].grad_norm) for _ in range(30)]

    with ThreadPoolExecutor(12) as callers:
        assert len(np.unique(list(callers.map(train, range(12), timeout=100)))) == 1
