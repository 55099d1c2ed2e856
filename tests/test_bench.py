"""`jaxpg bench`, and what it is made of. No test depends on how fast anything is."""

import json
import time
from functools import partial

import numpy as np
import pytest
from probes import bandit

import jaxpg
from jaxpg.backends import devices, reference
from jaxpg.bench import agreement, compiled, throughput
from jaxpg.cli import main


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(throughput, "_TURN_SECONDS", 0.004)
    monkeypatch.setattr(devices, "batch_sizes_to_try", lambda device: (2, 8))


def test_it_checks_and_times_each_back_end_and_names_the_best(capsys):
    assert main(["bench", "probes:coin", "--hidden", "3", "--seconds", "1e3", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    names = {jaxpg.reinforce("CartPole-v1").backend.name, "xla", "reference"}
    rows = result["results"]
    assert {(x["backend"], x["num_envs"]) for x in rows} == {(x, n) for x in names for n in (2, 8)}
    assert result["best"] == max(rows, key=lambda row: row["steps_per_second"])
    assert result["agreement"].keys() == names - {"reference"}
    assert result["machine"]["jaxpg"] == jaxpg.__version__


def test_its_table_shows_the_machine_and_only_what_was_asked_for(capsys):
    flags = (
        "--algo",
        "A2C",
        "--rollout-steps",
        "2",
        "--backend",
        "reference",
        "--num-envs",
        "40",
        "--hidden",
        "3",
    )
    assert main(["bench", "cartpole-v1", *flags]) == 0
    out = capsys.readouterr().out
    assert out.count("| reference | 40 ") == out.count("| reference ") == 1
    assert "gymnax" in out
    assert "Best: --num-envs 40" in out


def test_back_ends_that_disagree_are_not_timed(capsys, monkeypatch):
    right = reference.discounted_sums
    monkeypatch.setattr(reference, "discounted_sums", lambda *args: 1.1 * right(*args))
    assert main(["bench", "pendulum-v1", "--backend", "xla", "--hidden", "3"]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert "xla differs from the reference" in err


def test_only_steps_inside_episodes_count_and_time_runs_out_for_later_sizes():
    env, notes = bandit(lambda action: 1.0, limit=9), []
    env.move = lambda key, seen, action: (seen + 1, 1.0, seen[0] >= 3)
    build = partial(jaxpg.reinforce, env, hidden=2)
    (row,) = throughput.measure(build, ["reference"], [5, 50], None, time.monotonic(), notes.append)
    assert row.steps_per_second * row.update_seconds == pytest.approx(5 * 3)
    assert notes[1:] == ["reference stops before 50 environments, for lack of time"]


def test_a_nan_on_one_side_alone_is_a_disagreement():
    assert agreement.relative_error([np.nan, 3.0, 5.0], [np.nan, 3.0, 4.0]) == pytest.approx(0.2)
    assert not agreement.relative_error([np.nan, 4.0], [3.0, 4.0]) < agreement.TOLERANCE


def test_launches_are_counted_through_loops_and_branches():
    text = """
%fused (p: f32[]) -> f32[] {
  ROOT %c = f32[] copy(%p)
}
%one (p: f32[]) -> f32[] {
  %a = f32[] fusion(%p), kind=kLoop, calls=%fused
  ROOT %b = f32[] bitcast(%a)
}
%two (p: f32[]) -> f32[] {
  %a = f32[] custom-call(%p), custom_call_target="kernel"
  ROOT %b = f32[] copy(%a)
}
ENTRY %main (p: f32[]) -> f32[] {
  %a = f32[] while(%p), condition=%one, body=%two, backend_config={"known_trip_count":{"n":"50"}}
  %b = f32[] while(%a), condition=%two, body=%one
  ROOT %c = f32[] conditional(%p, %a, %b), branch_computations={%one, %two}
}
"""
    assert compiled.count_launches(text, open_loop_turns=7) == 2 * 50 + 7 + 2
