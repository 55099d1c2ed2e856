"""Real processes, killed, signalled and starved of disk, leave runs that resume exactly."""

import os
import shutil
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from probes import assert_same_state

import jaxpg
from jaxpg.runs import log, saving
from jaxpg.runs.directory import RunDirectory
from jaxpg.runs.record import Plan
from jaxpg.runs.training import Trainer

# Checkpoints follow each other with no pause, so that most kills land in the middle of one.
PROGRAM = """
import os, resource, signal, sys
from jaxpg.cli import cache, main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
cache.use()
from jaxpg.runs import chunks, training
training.CHECKPOINT_SECONDS, chunks._SECONDS = 0, 0.002
if "FILE_LIMIT" in os.environ:
    resource.setrlimit(resource.RLIMIT_FSIZE, [int(os.environ["FILE_LIMIT"])] * 2)
sys.exit(main())
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*words, **variables):
        environment = (
            os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")} | variables
        )
        command = [sys.executable, "-c", PROGRAM, *map(str, words)]
        started.append(
            subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()
        process.stderr.close()


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def test_a_run_survives_kills_signals_and_a_full_disk(start, tmp_path):
    run = RunDirectory(tmp_path / "run")

    def newest():
        return max(run.checkpoints(), default=0)

    def resumed():
        before, process = newest(), start("resume", run.path)
        wait_for(lambda: newest() > before, process)
        return process

    process = start(
        "train", "--num-envs", 2, "--horizon", 20, "--updates", 10**6, "--out", run.path
    )
    wait_for(run.holds_run, process)
    process.kill()  # before the first checkpoint
    process.wait()
    process, frozen = resumed(), []
    # A stopped process has left on disk just what killing it then would.
    for delay in np.random.default_rng(0).uniform(0, 0.1, 30):
        time.sleep(delay)
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)
        frozen.append(shutil.copytree(run.path, tmp_path / f"frozen-{len(frozen)}"))
        process.send_signal(signal.SIGCONT)
    assert any(list(path.glob("checkpoints/*tmp*")) for path in frozen)
    wait_for(lambda: list(run.path.glob("checkpoints/*tmp*")), process)
    process.kill()  # in the middle of a save
    process.wait()

    for number in signal.SIGINT, signal.SIGTERM:
        process = resumed()
        process.send_signal(number)
        assert "stopped and saved" in process.communicate()[1]
        assert process.returncode == 128 + number
        assert log.read(run.metrics)["update"][-1] == newest()

    # With its metrics set aside, the first file to outgrow the limit is the checkpoint's.
    before, rows = newest(), run.metrics.rename(tmp_path / "rows")
    process = start("resume", run.path, FILE_LIMIT="3000")
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert "Traceback" not in errors
    assert "cannot write a checkpoint" in errors.splitlines()[-1]
    assert newest() == before
    rows.replace(run.metrics)

    total = before + 5
    assert start("resume", run.path, "--updates", total).wait() == 0
    algo, state = jaxpg.load(run.path)
    expected, metrics = algo.train(algo.init(jax.random.key(0)), total)
    assert_same_state(state, expected)
    np.testing.assert_array_equal(np.float32(log.read(run.metrics)["grad_norm"]), metrics.grad_norm)

    trainer = Trainer(algo, state, Plan(total))
    for copy in map(RunDirectory, frozen):
        restored = saving.restore(copy, algo)
        copy.discard_after(int(restored.updates))
        assert_same_state(trainer.train(restored, copy, []), expected)
        logged = np.float32(log.read(copy.metrics)["grad_norm"])
        np.testing.assert_array_equal(logged, metrics.grad_norm)
