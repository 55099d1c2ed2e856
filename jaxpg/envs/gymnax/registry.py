"""gymnax's environments, by id."""

import difflib
from functools import cache
from typing import Any

import gymnax
import jax

from jaxpg import env_ids


def _stem(name: str) -> str:
    """Without its version or family, which many ids share and which would make them look alike."""
    return name.rpartition("/")[2].partition("-")[0]


def canonical_id(name: str) -> str:
    """The registered gymnax id that `name` spells, in any letter case."""
    if found := env_ids.find("gymnax", name, gymnax.registered_envs):
        return found
    typed = name.strip().lower().replace("_", "-")
    known = {env_id.lower(): env_id for env_id in gymnax.registered_envs}
    stems = {_stem(lower): env_id for lower, env_id in known.items()}
    nearest = difflib.get_close_matches(_stem(typed), stems, n=1, cutoff=0.8)
    if nearest := nearest or [stem for stem in stems if stem.startswith(_stem(typed))]:
        raise ValueError(f"unknown environment {name!r}; did you mean {stems[nearest[0]]!r}?")
    raise ValueError(
        f"unknown environment {name!r}: gymnax does not have it, and jaxpg needs environments that "
        f"are written in JAX. Bring your own; write SUITE/ID with {', '.join(env_ids.SUITES)}; or "
        f"choose from {', '.join(known.values())}"
    )


@cache
def make(env_id: str) -> Any:
    # gymnax caches its traces by environment object, so one object serves every caller. It may
    # be first asked for inside `jit`, whose tracers it must not keep.
    with jax.core.eval_context():
        return gymnax.make(env_id)[0]
