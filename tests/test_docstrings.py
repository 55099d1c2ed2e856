"""Every public function documents its arguments, and every example in a docstring runs."""

import doctest
import inspect
import re
from importlib import metadata

import jax
import jax.numpy as jnp
import pytest

import jaxpg


def public(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
            continue
        yield f"{module.__name__}.{name}", value
        if inspect.isclass(value) and value is not jaxpg.MLP:  # whose methods are Flax's
            for method, function in vars(value).items():
                if inspect.isfunction(function) and method[0] != "_" and method != "replace":
                    yield f"{module.__name__}.{name}.{method}", function


PUBLIC = dict(public(jaxpg))
EXAMPLES = [name for name, value in PUBLIC.items() if ">>>" in (value.__doc__ or "")]
# Users are handed these, and do not call them.
RESULTS = "Algorithm", "GameMetrics", "GameState", "Riddle", "SelfPlay"


def undocumented(name, value):
    text = inspect.getdoc(value)
    if not text:
        return ["everything"]
    if name.endswith(RESULTS) or getattr(value, "_is_protocol", False):
        return []
    entries = re.findall(r"^    \**([\w, ]+):", text.partition("Args:")[2], re.MULTILINE)
    described = {*", ".join(entries).split(", "), "self", "parent", "name"}
    return [x for x in inspect.signature(value).parameters if x not in described]


def test_every_argument_is_documented():
    assert not {name: found for name, x in PUBLIC.items() if (found := undocumented(name, x))}


def test_the_main_functions_have_an_example():
    main = "reinforce a2c ppo fit sweep rollout.episodes gradient.policy_gradient games.self_play"
    assert {f"jaxpg.{name}" for name in main.split()} <= set(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "jaxpg": jaxpg}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert not doctest.DocTestRunner().run(example).failed


def test_an_algorithms_compiled_functions_keep_their_docstrings():
    algo = jaxpg.reinforce("CartPole-v1")
    for name in "init", "step", "train", "evaluate", "act", "distribution":
        assert getattr(algo, name).__doc__ == getattr(jaxpg.Algorithm, name).__doc__


def test_the_version_is_the_installed_one():
    assert jaxpg.__version__ == metadata.version("jaxpg")
