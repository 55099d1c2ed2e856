"""The process and the machine around training: signals, logging, memory limits and the cache."""

import os
import signal
import subprocess
import sys
from functools import cache

import jax
import pytest
from probes import assert_same_state, bandit

import jaxpg
from jaxpg.backends import devices
from jaxpg.cli import cache as compilation_cache


@cache
def small():
    algo = jaxpg.reinforce(bandit(lambda action: 1.0 * action), num_envs=4, hidden=(4,))
    return algo, algo.init(jax.random.key(0))


@pytest.fixture
def handle():
    """`signal.signal`, undone afterwards. A background job starts with SIGINT ignored."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def fit_and_signal(number, updates, out):
    return jaxpg.fit(*small(), updates, out=out, callback=lambda _: signal.raise_signal(number))


def test_ctrl_c_saves_first(handle, tmp_path):
    handle(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        fit_and_signal(signal.SIGINT, 10**6, tmp_path)
    assert jaxpg.load(tmp_path, env=small()[0].env)[1].updates == 1


def test_an_ignored_signal_does_not_stop_training(handle):
    handle(signal.SIGINT, signal.SIG_IGN)
    assert fit_and_signal(signal.SIGINT, 30, None).updates == 30


def test_a_handler_that_returns_finds_the_run_saved_and_training_goes_on(handle, tmp_path):
    algo, first = small()
    saved = []
    handle(signal.SIGTERM, lambda *_: saved.append(max(os.listdir(tmp_path / "checkpoints"))))
    assert_same_state(fit_and_signal(signal.SIGTERM, 3, tmp_path), algo.train(first, 3)[0])
    assert saved == ["1", "2", "3"]


def test_saving_and_loading_change_no_global_setting(tmp_path):
    program = """
import asyncio, logging, os, signal, sys, jax, jaxpg
algo = jaxpg.reinforce("CartPole-v1", num_envs=2, hidden=(2,), horizon=2)
logging.getLogger("absl").setLevel(logging.WARNING)
options = list(jax.config.values)
def settings():
    loggers = [(x.level, list(x.handlers)) for x in map(logging.getLogger, ["", "absl", "asyncio"])]
    handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
    hooks = sys.excepthook, sys.unraisablehook, type(asyncio.get_event_loop_policy())
    return loggers, handlers, hooks, dict(os.environ), [jax.config.values[x] for x in options]
before = settings()
jaxpg.fit(algo, algo.init(jax.random.key(0)), 1, out=sys.argv[1])
jaxpg.load(sys.argv[1])
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


def control_groups(root, listing, files):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": listing}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("listing", "files", "limits"),
    [
        ("0::/", {"memory.max": "2000"}, [2000]),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "3000"}, [3000]),
        ("5:cpu:/a\n4:memory:/docker/1", {"memory/memory.limit_in_bytes": "4000"}, [4000]),
    ],
)
def test_a_containers_limit_is_found(tmp_path, listing, files, limits):
    assert list(devices.container_limits(control_groups(tmp_path, listing, files))) == limits


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "290000 100000", "a/b/cpu.max": "1600000 100000"}, 3),
        ("0::/", {"cpu.max": "20000 100000"}, 1),
        ("3:cpu,x:/", {"cpu,x/cpu.cfs_quota_us": "200", "cpu,x/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, listing, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    assert devices.usable_cores(control_groups(tmp_path, listing, files)) == cores


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("reinforce", {"hidden": (20_000, 20_000)}, r"^hidden=\(20000, 20000\) needs about 1"),
        (
            "a2c",
            {"hidden": (1024, 1024), "num_envs": 2**20, "rollout_steps": 1},
            "num_envs.*hidden",
        ),
        ("ppo", {"epochs": 10**7}, "^epochs="),
    ],
)
def test_what_outgrows_a_container_is_refused_by_name(monkeypatch, name, options, cause):
    monkeypatch.setattr(devices, "container_limits", lambda: [4 * 10**9])
    with pytest.raises(ValueError, match=cause):
        getattr(jaxpg, name)("CartPole-v1", **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("reinforce", {"hidden": (3000, 3000)}),
        ("a2c", {"hidden": (512, 512), "num_envs": 100_000, "rollout_steps": 2}),
        ("reinforce", {"hidden": (256, 256), "num_envs": 1000, "backend": "reference"}),
    ],
)
def test_the_estimate_is_near_what_xla_reserves(monkeypatch, name, options):
    def build():
        return getattr(jaxpg, name)("CartPole-v1", **options)

    algo = build()
    state = jax.eval_shape(algo.init, jax.random.key(0))
    sizes = algo.step.lower(state).compile().memory_analysis()
    real = sizes.temp_size_in_bytes + sizes.argument_size_in_bytes + sizes.output_size_in_bytes
    monkeypatch.setattr(devices, "memory_bytes", lambda _: 1.5 * real)
    build()
    monkeypatch.setattr(devices, "memory_bytes", lambda _: real / 1.5)
    with pytest.raises(ValueError, match="memory"):
        build()


def test_results_too_large_to_hold_are_refused():
    algo, state = small()
    with pytest.raises(ValueError, match=r"num_episodes=.* memory"):
        algo.evaluate(state, state.key, 10**12)
    with pytest.raises(ValueError, match=r"num_updates=.* memory"):
        algo.train(state, 10**12)


def test_torn_cache_entries_are_replaced_without_a_word(tmp_path):
    def riddle():
        command = [sys.executable, "-m", "jaxpg", "riddle", "--rubies=12", "--updates=2"]
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        return subprocess.run(command, env=variables, check=True, capture_output=True).stderr

    riddle()
    entries = list(tmp_path.glob("*-cache"))
    assert entries
    for path in entries:
        path.write_bytes(path.read_bytes()[:20])
    assert riddle() == b""
    assert all(path.stat().st_size > 20 for path in entries)


def test_the_cache_drops_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})
    (folder := tmp_path / "jaxpg").mkdir()
    for used in 3, 1, 4, 2:
        with (folder / f"{used}-cache").open("wb") as file:
            file.truncate(100 * 2**20)
        os.utime(file.name, (used, 0))
    compilation_cache.use()
    assert sorted(os.listdir(folder)) == ["3-cache", "4-cache"]
