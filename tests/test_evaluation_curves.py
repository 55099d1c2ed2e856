import jax
import numpy as np
import pytest
from probes import assert_refused, assert_same_state

import jaxpg
from jaxpg.runs import log
from jaxpg.runs.directory import RunDirectory


def test_evaluations_fall_on_multiples_change_nothing_and_keep_the_best(tmp_path):
    algo = jaxpg.reinforce("CartPole-v1", num_envs=4, hidden=(5,), learning_rate=0.3)
    states = [algo.init(jax.random.key(0))]
    for _ in range(26):
        states.append(algo.step(states[-1])[0])
    keys = {n: jax.random.fold_in(states[n].key, 2**32 - 1) for n in range(3, 27, 3)}
    scores = {n: float(algo.evaluate(states[n], key, 8).mean()) for n, key in keys.items()}
    best = max(scores, key=scores.get)
    assert 3 < best < 24

    chunks = []
    options = {"eval_every": 3, "keep_best": True, "episodes": 8, "callback": chunks.append}
    state = jaxpg.fit(algo, states[0], best + 1, out=tmp_path, **options)
    state = jaxpg.fit(algo, state, 25 - best, out=tmp_path, **options)
    assert_same_state(state, states[26])
    assert_same_state(jaxpg.load(tmp_path / "best")[1], states[best])
    logged = log.read(tmp_path / "metrics.csv")["eval_return"]
    np.testing.assert_allclose(logged, [scores.get(n, np.nan) for n in range(1, 27)])
    np.testing.assert_allclose(np.concatenate([x.metrics["eval_return"] for x in chunks]), logged)

    (tmp_path / "best/metrics.csv").touch()
    with pytest.raises(FileExistsError, match="a run of its own"):
        jaxpg.fit(algo, state, 1, out=tmp_path, keep_best=True)
    for idle in {"keep_best": True}, {"eval_every": 2}:
        with pytest.raises(ValueError, match="no effect"):
            jaxpg.fit(algo, state, 1, **idle)


def test_the_command_reports_the_best_and_leaves_another_run_alone(run, result, tmp_path):
    trained = result("train", "probes:coin", "--hidden", 3, "--updates", 40, "--keep-best")
    directory = RunDirectory(trained["run"])
    scores = log.read(directory.metrics)["eval_return"]
    assert np.flatnonzero(np.isfinite(scores)).tolist() == list(range(1, 40, 2))
    assert trained["best"]["mean_return"] == pytest.approx(np.nanmax(scores))
    assert trained["best"]["updates"] == directory.best.checkpoints()[0] == np.nanargmax(scores) + 1
    (tmp_path / "other").mkdir()
    directory.best.path.rename("other/best")
    assert_refused(run("train", "--keep-best", "--out", "other"), "a run of its own")
