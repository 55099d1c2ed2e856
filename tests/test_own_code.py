"""A user's environment, policy and distribution do under jaxpg what they do under plain `jit`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax import wrappers
from gymnax.environments import spaces
from jax.experimental import io_callback
from probes import Probe, ProbeState, assert_close, assert_same_state, bandit, random_params

import jaxpg
from jaxpg.backends.xla import rewritings
from jaxpg.backends.xla.tuning import CPU

KEY = jax.random.key(0)
SMALL = {"reinforce": {"num_envs": 4}, "ppo": {"num_envs": 4, "rollout_steps": 6}}


def first_return(name, env, **options):
    """The mean return in the first update, and in evaluation."""
    algo = getattr(jaxpg, name)(env, **SMALL[name] | options)
    both = jax.jit(lambda x: (algo.step(x)[1].episode_return, algo.evaluate(x, KEY, 4).mean()))
    return np.array(both(algo.init(KEY)))


def through_a_ref(value):
    cell = jax.new_ref(jnp.zeros(2))
    cell[0] = value
    return cell[...].sum()


@pytest.mark.parametrize("name", SMALL)
def test_writes_to_refs_are_kept_in_resets_steps_and_nested_calls(name):
    def move(key, seen, action):
        return seen, jax.jit(through_a_ref)(seen[0] + 0 * action), False

    env = Probe(lambda key: through_a_ref(2.0)[None], move, limit=3)
    np.testing.assert_array_equal(first_return(name, env, hidden=(4,)), [6, 6])


def test_writes_to_refs_are_kept_in_a_policy_and_in_its_gradient():
    class Policy(nn.Module):
        uses_a_ref: bool

        @nn.compact
        def __call__(self, observation):
            first, second = nn.Dense(2)(observation)
            return jnp.stack([through_a_ref(first) if self.uses_a_ref else first, second])

    def trained(policy):
        algo = jaxpg.reinforce(bandit(lambda action: 1.0 * action, limit=2), policy=policy)
        return algo.step(algo.init(KEY))[0].params

    assert_close(trained(Policy(True)), trained(Policy(False)))


def test_a_ref_from_outside_is_read_as_it_is_now():
    prize = jax.new_ref(1.0)
    algo = jaxpg.reinforce(bandit(lambda action: prize[...] + 0 * action), hidden=(4,))
    state = algo.init(KEY)
    assert algo.step(state)[1].episode_return == 1
    prize[...] = 5.0
    assert algo.step(state)[1].episode_return == 5


@pytest.mark.parametrize(
    "report", [jax.debug.callback, lambda call, x: io_callback(call, None, x)], ids=["debug", "io"]
)
def test_a_callback_runs_once_per_step_and_changes_no_result(report):
    calls = []

    def returns(reports):
        def move(key, seen, action):
            if reports:
                report(lambda x: calls.append(x), seen[0])
            return seen + 1, action + jax.random.normal(key), False

        algo = jaxpg.reinforce(Probe(lambda key: jnp.zeros(1), move, limit=3), hidden=(4,))
        return algo.evaluate(algo.init(KEY), KEY, 257)  # more than play in one group

    assert_close(returns(True), returns(False))
    jax.effects_barrier()
    assert np.bincount(np.int32(calls)).tolist() == [257] * 3


def test_a_policy_prints(capfd):
    class Talkative(nn.Module):
        @nn.compact
        def __call__(self, observation):
            jax.debug.print("saw {}", observation[0])
            return nn.Dense(2)(observation)

    algo = jaxpg.reinforce(bandit(lambda action: 1.0), policy=Talkative())
    state = algo.init(KEY)
    jax.effects_barrier()
    capfd.readouterr()
    algo.act(state, KEY, [7.0])
    jax.effects_barrier()
    assert capfd.readouterr().out == "saw 7.0\n"


@pytest.mark.parametrize("name", SMALL)
def test_sines_and_cosines_of_large_angles_are_right(name):
    def move(key, seen, action):
        return seen, jnp.sin(seen[0] + 0 * action) + 2 * jnp.cos(-3e22 * seen[1]), True

    env = Probe(lambda key: jnp.array([1e8, 1.0]), move)
    wanted = np.sin(1e8) + 2 * np.cos(float(np.float32(3e22)))
    np.testing.assert_allclose(first_return(name, env, hidden=(4,)), wanted, atol=1e-6)


def test_a_layer_in_half_precision_sums_as_it_does_alone():
    layer, seen = nn.Dense(5, dtype=jnp.bfloat16), np.linspace(-3, 7, 8, dtype="f4")
    params = random_params(layer, seen)
    found = jax.jit(rewritings.faster(CPU, layer.apply))(params, seen)
    np.testing.assert_array_equal(found, jax.jit(layer.apply)(params, seen))


class Shifted(jaxpg.Gaussian):
    """It has a field, a mode and a way of sampling of its own."""

    shift: jax.Array

    def mode(self):
        return self.shift

    def sample(self, key, shape=()):
        return self.shift + 1 + jax.random.bernoulli(jax.random.split(key)[1], shape=(1,))

    def entropy(self):
        return 7 + 0 * self.shift.sum()


class Last(jaxpg.Categorical):
    def sample(self, key, shape=()):
        return jnp.int32(1)


class Head(nn.Module):
    kind: type

    @nn.compact
    def __call__(self, observation):
        if self.kind is Last:
            return Last(nn.Dense(2)(observation))
        return Shifted(nn.Dense(1)(observation), jnp.zeros(()), shift=jnp.full(1, 3.0))


@pytest.mark.parametrize("name", SMALL)
def test_a_subclass_of_a_distribution_keeps_its_fields_and_methods(name):
    env = bandit(lambda action: action[0], spaces.Box(-9, 9, (1,)))
    algo = getattr(jaxpg, name)(env, policy=Head(Shifted), **SMALL[name])
    state, metrics = algo.step(algo.init(KEY))
    assert metrics.entropy == 7
    assert 4 <= metrics.episode_return <= 5
    assert set(algo.evaluate(state, KEY).tolist()) == {4, 5}
    assert algo.act(state, KEY, [1.0], greedy=True) == 3


def test_a_subclass_of_categorical_samples_in_its_own_way():
    env = bandit(lambda action: 1.0 * action)
    np.testing.assert_array_equal(first_return("reinforce", env, policy=Head(Last)), [1, 1])


class Keyed(Probe):
    """Draws its rewards from keys that it keeps in its state."""

    def __init__(self):
        super().__init__(None, None, limit=3)

    def reset_env(self, key, params):
        return jnp.ones(1), ProbeState(0, {"one": key, "two": jax.random.split(key)})

    def step_env(self, key, state, action, params):
        keys = jax.random.split(state.seen["one"], 3)
        after = ProbeState(state.time + 1, {"one": keys[0], "two": keys[1:]})
        return jnp.ones(1), after, jax.random.uniform(state.seen["two"][1]), False, {}


@pytest.mark.parametrize(
    ("name", "wrap"), [("reinforce", lambda env: env), ("ppo", wrappers.LogWrapper)]
)
def test_keys_in_the_state_train_save_and_resume(name, wrap, tmp_path):
    env = wrap(Keyed())
    algo = getattr(jaxpg, name)(env, hidden=(4,), mesh=jax.make_mesh((2,), ("x",)), **SMALL[name])
    half = jaxpg.fit(algo, algo.init(KEY), 2, out=tmp_path)
    returns = algo.evaluate(half, KEY, 400)
    assert returns.mean() == pytest.approx(1.5, abs=0.1)
    assert returns.std() == pytest.approx(0.5, abs=0.1)
    _, loaded = jaxpg.load(tmp_path, env=env)
    assert_same_state(algo.step(loaded)[0], algo.step(half)[0])


def test_a_state_that_starts_with_a_legacy_key_can_keep_the_steps_key():
    class Legacy(Keyed):
        def reset_env(self, key, params):
            return jnp.ones(1), ProbeState(0, jax.random.PRNGKey(0))

        def step_env(self, key, state, action, params):
            reward = jax.random.uniform(state.seen) * (state.time > 0)
            return jnp.ones(1), ProbeState(state.time + 1, key), reward, False, {}

    algo = jaxpg.a2c(Legacy(), hidden=(4,))
    assert algo.step(algo.init(KEY))[1].episode_return == pytest.approx(1, abs=0.05)


def test_keys_in_the_state_go_through_a_sweep():
    result = jaxpg.sweep(Keyed(), algo="a2c", seeds=2, updates=1, hidden=(4,), **SMALL["ppo"])
    algo, state = result.take(result.best)
    assert algo.step(state)[0].updates == 2
