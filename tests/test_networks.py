"""The built-in networks' convolutions, value head, starting weights and activations."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnax.environments import spaces
from probes import Probe, Table, Tabular, assert_close, bandit, corridor, flat, random_params, table

import jaxpg
from jaxpg import MLP
from jaxpg.bench.agreement import errors
from jaxpg.options import ACTIVATIONS
from jaxpg.presets import Preset

KEY = jax.random.key(0)


def test_convolutions_learn_a_picture_within_a_pytree():
    def start(key):
        row, column, colour, flip = jax.random.randint(key, (4,), 0, jnp.array([5, 6, 2, 2]))
        picture = jnp.zeros((5, 6, 2), jnp.uint8).at[row, column, colour].set(255)
        return {"picture": picture, "flip": 1.0 * flip}

    def move(key, seen, action):
        return seen, 1.0 * (action == (seen["picture"][..., 1].any() != (seen["flip"] > 0))), True

    options = {"encoder": "cnn", "channels": 4, "hidden": (16,), "num_envs": 256}
    space = spaces.Dict({"picture": spaces.Box(0, 255, (5, 6, 2), jnp.uint8)})
    algo = jaxpg.reinforce(Probe(start, move, 2, observations=space), **options)
    state, metrics = algo.train(algo.init(KEY), 300)
    assert state.params["params"]["Dense_0"]["kernel"].shape == (1 + 3 * 4 * 4, 16)
    assert metrics.episode_return[-1] > 0.95


@pytest.mark.parametrize("shape", [(3, 3), (17, 20, 2), (50, 71, 1)], ids=str)
def test_every_pixel_reaches_the_output(shape):
    network, picture = MLP(1, (), "tanh", encoder="cnn", channels=2), jnp.zeros(shape)
    params = random_params(network, picture, scale=0.1)
    assert jax.jit(jax.grad(lambda x: network.apply(params, x)[0]))(picture).all()


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_xlas_form_of_convolutions_gives_the_references_update(memory):
    env = Probe(
        lambda key: jax.random.normal(key, (17, 19, 2)), lambda _, x, a: (-x, 1.0 * a, a > 0), 3
    )
    options = {"encoder": "cnn", "channels": 3, "hidden": (4,), "memory": memory, "num_envs": 5}
    assert errors(Preset("", "reinforce", options), ["xla"], env=env)["xla"] < 1e-4


class Both(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return Table((2, 2), name="policy")(observation), Table((2,), name="value")(observation)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reinforce", {"baseline": "value"}),
        ("a2c", {"rollout_steps": 1, "normalize_advantages": False}),
        ("ppo", {"rollout_steps": 1, "normalize_advantages": False, "epochs": 1, "minibatches": 1}),
    ],
)
def test_a_value_head_is_the_baseline_and_learns_by_its_coefficient(name, options):
    env = Tabular(corridor([0]).replace(reward=jnp.array([[3.0, 1.0], [0, 0]])))
    algo = getattr(jaxpg, name)(
        env, policy=Both(), value_coef=0.25, optimizer=optax.sgd(1.0), **options
    )
    heads = {"policy": table(np.zeros((2, 2)))["params"], "value": table([2, 0])["params"]}
    state, metrics = algo.step(algo.init(KEY, {"params": heads}))
    assert algo.critic is state.critic_params is None
    error = metrics.episode_return - 2  # and every advantage is 1 or -1
    np.testing.assert_allclose(
        flat(state.params), [0.5, -0.5, 0, 0, 2 + 0.25 * error, 0], atol=1e-6
    )
    np.testing.assert_allclose(
        [metrics.value_loss, metrics.explained_variance], [0.5, 0], atol=1e-6
    )


class Pair(nn.Module):
    @nn.compact
    def __call__(self, observation):
        return nn.Dense(3)(observation), nn.Dense(1)(observation)


def test_a_pair_of_logits_is_not_taken_for_a_value():
    env = bandit(jnp.sum, spaces.Tuple([spaces.Discrete(3), spaces.Discrete(1)]))
    assert jaxpg.a2c(env, policy=Pair(), backend="reference").critic is not None
    assert (
        jaxpg.a2c(bandit(jnp.sum, spaces.Discrete(3)), policy=Pair(), backend="reference").critic
        is None
    )


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ppo", {"encoder": "cnn"}, r"needs a picture .* \[\(2,\)\]"),
        ("ppo", {"channels": 8}, 'no effect without encoder="cnn"'),
        ("ppo", {"value_coef": 1}, "no effect without a shared trunk"),
        ("ppo", {"shared_trunk": True, "policy": nn.Dense(3)}, r"returns \(output, value\)"),
        ("ppo", {"shared_trunk": True, "critic_learning_rate": 1}, "no effect with a shared trunk"),
        ("ppo", {"policy": Pair(), "critic": nn.Dense(1)}, "no effect with a shared trunk"),
        ("reinforce", {"shared_trunk": True}, 'without baseline="value"'),
        ("reinforce", {"policy": Pair()}, 'only with baseline="value"'),
    ],
)
def test_what_does_not_fit_together_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(jaxpg, name)("MountainCar-v0", **options)


def test_orthogonal_weights_have_the_usual_gains():
    options = {"weight_init": "orthogonal", "hidden": (4,), "backend": "reference"}
    state = jaxpg.a2c("CartPole-v1", **options).init(KEY)
    layers = state.params["params"], state.critic_params["params"]
    kernels = layers[0]["Dense_0"], layers[0]["Dense_1"], layers[1]["Dense_1"]
    for layer, square in zip(kernels, (2, 1e-4, 1), strict=True):
        assert_close(layer["kernel"].T @ layer["kernel"], square * np.eye(len(layer["bias"])))


@pytest.mark.native
def test_every_activation_runs_in_the_native_kernels():
    networks = [MLP(1, (1,), name) for name in ACTIVATIONS]
    params, seen = (
        random_params(networks[0], jnp.zeros(1), scale=2),
        np.linspace(-3, 3, 40, dtype="f4")[None],
    )

    def of_step(all_params, x):
        return sum(
            network.apply(own, x)[0] for network, own in zip(networks, all_params, strict=True)
        )

    def slopes(backend):
        return jax.jit(lambda x: jaxpg.gradient.summed_gradient(of_step, x, seen, backend=backend))(
            [params] * len(networks)
        )

    assert_close(slopes("native"), found := slopes("reference"))
    assert len({flat(x).tobytes() for x in found}) == len(ACTIVATIONS) - 1  # swish is silu
