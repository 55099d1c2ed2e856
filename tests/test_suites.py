"""Each suite's adapter, on the real package. Those that are not installed are skipped."""

import json
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from probes import assert_same_state
from test_docs import ROOT, blocks
from test_native_compiler import natively

import jaxpg
from jaxpg import env_ids, presets
from jaxpg.cli import main
from jaxpg.envs.resolve import as_task, canonical_id

pytestmark = [pytest.mark.suites, pytest.mark.filterwarnings("ignore")]
KEY = jax.random.key(0)


def needs(suite):
    return pytest.importorskip(env_ids.SUITES[suite])


def follow(task, own_step, steps, num_envs=8):
    """Random play beside `own_step(key, state, action) -> (observation, reward, done)`.

    Checks that they agree at each step, and that episodes start afresh. Gives jaxpg's steps.
    """

    def both(position, key):
        (_, state), (action_key, key) = position, jax.random.split(key)
        if task.discrete:
            action = jax.random.randint(action_key, task.action_shape.shape, 0, task.action_size)
        else:
            action = jax.random.uniform(action_key, task.action_shape.shape, minval=-0.5)
        step, final = task.step_and_restart(key, state, action)
        step_key, reset_key = jax.random.split(key)
        theirs = own_step(step_key, jax.tree.map(lambda x: x, state.state), action)
        ours = final, step.reward, step.terminated | step.truncated
        return step[:2], (
            step._replace(state=state.time + 1),
            ours,
            theirs,
            task.reset(reset_key)[0],
        )

    def play(key):
        keys = jax.random.split(key, steps + 1)
        return jax.lax.scan(both, task.reset(keys[0]), keys[1:])[1]

    played, ours, theirs, fresh = jax.device_get(
        jax.jit(jax.vmap(play))(jax.random.split(KEY, num_envs))
    )
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), ours, theirs)
    ended = ours[2]
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a[ended], b[ended], atol=1e-5),
        played.observation,
        fresh,
    )
    assert (played.state[:, 1:][ended[:, :-1]] == 1).all()
    return played


def lengths(played):
    """Of the episodes that terminated, and of those that were only truncated."""
    return set(played.state[played.terminated]), set(
        played.state[played.truncated & ~played.terminated]
    )


def test_brax_with_its_wrappers_keeps_their_limit_and_not_their_cached_start():
    envs = needs("brax") and import_module("brax.envs")
    own = envs.create("inverted_pendulum", episode_length=14, auto_reset=False, backend="spring")
    task = as_task(
        envs.create("inverted_pendulum", episode_length=14, backend="spring", batch_size=3)
    )

    def own_step(key, state, action):
        state = own.step(state, action)
        return state.obs, state.reward, state.done > 0

    played = follow(task, own_step, 42)
    assert lengths(played)[1] == {14}
    assert played.terminated.any()
    assert len(np.unique(starts := played.observation[played.truncated], axis=0)) == len(starts)


def test_playground_has_its_configured_limit_and_takes_gravity():
    registry = needs("playground").registry
    own = registry.load("PendulumSwingup", config_overrides={"impl": "jax", "episode_length": 3})
    task = as_task(own, {"gravity": 3})
    own = registry.load("PendulumSwingup", config_overrides={"impl": "jax"})
    own._mjx_model = own.mjx_model.tree_replace({"opt.gravity": jnp.array([0, 0, -3.0])})

    def own_step(key, state, action):
        after = own.step(state, action)
        return after.obs, after.reward, jnp.isclose(after.data.time, 3 * own.dt)

    assert lengths(follow(task, own_step, 7, num_envs=2)) == (set(), {3})


@pytest.mark.native
@pytest.mark.parametrize(
    ("env", "steps"), [("playground/CartpoleBalance", 100), ("brax/inverted_pendulum", 10)]
)
def test_a_small_simulator_compiles_to_a_kernel_that_agrees_with_jax(env, steps):
    needs(env_ids.split(env)[0])
    task, keys = as_task(env), jax.random.split(KEY, 5)

    def pushed(key):  # until the cart is at the end of its rail, where the solver has work to do
        def push(state, _):
            step = task.step(key, state, jnp.ones(1))
            return step.state, step.observation

        return jax.lax.scan(push, task.reset(key)[1], length=steps)[1]

    found, expected = natively(pushed, keys), jax.jit(jax.vmap(pushed))(keys)
    assert expected[:, :, 0].max() > 0.9
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_jumanjis_time_limit_is_not_a_termination():
    jumanji = needs("jumanji")
    own = jumanji.make("Snake-v1", num_rows=4, num_cols=4, time_limit=3)

    def own_step(key, state, action):
        _, timestep = own.step(state, action)
        return timestep.observation, timestep.reward, timestep.last()

    task = as_task(import_module("jumanji.wrappers").AutoResetWrapper(own))
    assert lengths(follow(task, own_step, 30)) == ({1, 2, 3}, {3})
    assert task.encodings.categories == (0, 0, 0)  # the step count is no label


@pytest.mark.parametrize(("name", "parts"), [("Minesweeper", (10, 10)), ("Cleaner", (4, 4, 4))])
def test_jumanjis_joint_masks_and_masks_for_each_part_are_kept_to(name, parts):
    needs("jumanji")
    algo = jaxpg.reinforce(f"jumanji/{name}", hidden=2, backend="reference")
    observation, _ = jax.jit(algo.task.reset)(KEY)
    mask = np.random.default_rng(0).uniform(size=observation.action_mask.shape) < 0.6
    mask[:, -1] = True
    choices = algo.distribution(algo.init(KEY), observation._replace(action_mask=mask))
    actions = np.asarray(choices.sample(KEY, (200,)))
    assert choices.sizes == parts
    assert (mask[tuple(actions.T)] if mask.shape == parts else mask[np.arange(3), actions]).all()


def test_navix_does_not_spend_a_step_on_its_reset():
    own = needs("navix").make("Navix-Empty-Random-5x5-v0", max_steps=9)

    def own_step(key, timestep, action):
        cache = own.reset(key).state.cache
        timestep = own.step(timestep.replace(state=timestep.state.replace(cache=cache)), action)
        return timestep.observation, timestep.reward, timestep.is_done()

    played = follow(task := as_task(own), own_step, 60)
    assert played.observation.max() < task.encodings.categories[0] < 20
    assert lengths(played)[1] == {9}
    assert played.terminated.any()
    np.testing.assert_array_equal(played.terminated, played.reward > 0)


def test_xland_is_truncated_where_its_discount_is_one_and_has_labels():
    xminigrid = needs("xminigrid")
    own, params = xminigrid.make("MiniGrid-EmptyRandom-5x5", max_steps=9)

    def own_step(key, timestep, action):
        timestep = own.step(params, timestep, action)
        return timestep.observation, timestep.reward, timestep.last()

    task = as_task(import_module("xminigrid.wrappers").GymAutoResetWrapper(own), params)
    played = follow(task, own_step, 60)
    assert lengths(played)[1] == {9}
    assert played.terminated.any()
    np.testing.assert_array_equal(played.terminated, played.reward > 0)
    assert task.encodings.categories == (13,)


def test_craftax_shows_the_observation_that_its_own_reset_would_hide():
    needs("craftax")
    module = import_module("craftax.craftax_classic.envs.craftax_symbolic_env")
    small = module.StaticEnvParams(map_size=(16, 16), max_zombies=1, max_cows=1)
    task = as_task(module.CraftaxClassicSymbolicEnv(small), {"max_timesteps": 3})
    own = module.CraftaxClassicSymbolicEnvNoAutoReset(small)
    step, (_, state) = jax.jit(task.step), jax.jit(task.reset)(KEY)
    for time in 1, 2, 3:
        observation, _, reward, done, _ = own.step(KEY, state.state, 3, task.params)
        before, found = state, step(KEY, state, jnp.int32(3))
        np.testing.assert_allclose(found.observation, observation, atol=1e-6)
        assert (found.reward, found.terminated, found.truncated, done) == (
            reward,
            0,
            *[time == 3] * 2,
        )
        state = found.state
    dying = before._replace(state=before.state.replace(player_health=jnp.int32(-5)))
    assert step(KEY, dying, jnp.int32(3)).terminated


def test_pgx_plays_the_given_opponent_from_either_seat_and_pays_the_policys_reward():
    own = needs("pgx").make("tic_tac_toe")

    def last_free_square(key, observation):
        return 8 - observation["action_mask"][::-1].argmax()

    def own_step(key, table, action):
        game = own.step(table.game, action)
        reply = own.step(game, last_free_square(key, {"action_mask": game.legal_action_mask}))
        reward = (game.rewards + reply.rewards)[table.game.current_player]
        seen = {"observation": reply.observation, "action_mask": reply.legal_action_mask}
        return seen, reward, reply.terminated

    played = follow(as_task(own, {"opponent": last_free_square}), own_step, 200)
    assert not lengths(played)[1]
    assert set(played.reward[played.terminated]) >= {-1, 1}
    assert set(played.observation["action_mask"][played.terminated].sum(1)) == {8, 9}


def test_random_play_against_pgxs_random_opponent_is_drawn_as_often_as_it_should_be():
    needs("pgx")
    algo = jaxpg.reinforce("pgx/tic_tac_toe", hidden=())
    state = algo.init(KEY)
    returns = algo.evaluate(
        state.replace(params=jax.tree.map(jnp.zeros_like, state.params)), KEY, 40_000
    )
    # By enumeration, 8 in 63 such games are drawn.
    assert ((returns == 0).mean(), returns.mean()) == pytest.approx((8 / 63, 0), abs=0.012)


SMALL = ["--hidden=4", "--num-envs=2", "--updates=2", "--episodes=2"]


@pytest.mark.parametrize(
    ("env", "algo", "limit"),
    [
        ("brax/fast", "reinforce", "max_steps_in_episode"),
        ("playground/pendulum-swingup", "a2c", "max_steps_in_episode"),
        ("Jumanji/snake", "ppo", "max_steps_in_episode"),
        ("navix/empty-5x5", "reinforce", "max_steps_in_episode"),
        ("xminigrid/minigrid-empty-5x5", "a2c", "max_steps"),
        ("PGX/tic-tac-toe", "ppo", "max_steps_in_episode"),
    ],
)
def test_a_run_is_trained_stored_and_drawn(env, algo, limit, tmp_path, capsys):
    needs(suite := env_ids.split(env)[0])
    flags = [*SMALL, "--algo", algo, "--env-params", f"{limit}=3", "--out", str(tmp_path)]
    assert main(["train", env, *flags, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["env"], result["skipped"]) == (canonical_id(env), 0)
    assert jaxpg.load(tmp_path)[0].task.max_steps == 3
    if suite not in ("brax", "playground"):  # which need OpenGL
        assert main(["render", str(tmp_path)]) == 0
        with Image.open(tmp_path / "episode.gif") as gif:
            assert gif.n_frames == 3
            assert np.asarray(gif.convert("RGB"))[30:].std() > 10


def test_a_resumed_run_is_an_uninterrupted_one_and_a_sweep_runs(tmp_path):
    needs("pgx")
    algo = jaxpg.a2c("pgx/kuhn_poker", hidden=4, num_envs=2, rollout_steps=3, backend="reference")
    jaxpg.save(tmp_path, algo, state := algo.step(algo.init(KEY))[0])
    assert main(["resume", str(tmp_path), "--updates=2"]) == 0
    assert_same_state(jaxpg.load(tmp_path)[1].actors, algo.step(state)[0].actors)
    swept = jaxpg.sweep("pgx/kuhn_poker", {"learning_rate": [0, 0.02]}, seeds=1, episodes=2000)
    assert swept.best.setting == {"learning_rate": 0.02}


@pytest.mark.parametrize("env", [x for x in presets.table()["environments"] if "/" in x])
def test_each_preset_builds(env):
    needs(env_ids.split(env)[0])
    assert canonical_id(env) == env
    for name in "reinforce", "a2c", "ppo":
        assert jaxpg.preset(env, name).build(backend="reference").name == name


def test_the_manuals_examples_run():
    needs("pgx"), needs("playground")
    exec("\n".join(blocks(ROOT / "docs/environments.md", 'python title="suites.py"')), {})


def test_an_unknown_id_gets_the_nearest():
    needs("jumanji")
    with pytest.raises(ValueError, match="did you mean 'jumanji/Snake-v1'"):
        jaxpg.ppo("jumanji/Snek-v1")
