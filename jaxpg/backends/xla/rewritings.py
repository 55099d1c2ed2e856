"""Which forms replace which operations, in each kind of function of one sample."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jaxpg.backends.lanes.program import Operation, Rewriting, rewritten, rule_from
from jaxpg.backends.xla import small_arrays, thin, threefry
from jaxpg.backends.xla.tuning import Tuning

FUSED_THREEFRY = Rewriting(rule_from({"random_bits": threefry.random_bits}))


def with_fused_threefry(function: Callable[..., Any]) -> Callable[..., Any]:
    return rewritten(FUSED_THREEFRY, function)


def for_environments(tuning: Tuning) -> Rewriting:
    return small_arrays.kept_apart(tuning, Operation.bind)


def faster(tuning: Tuning, function: Callable[..., Any]) -> Callable[..., Any]:
    """A network or an objective, with its thin layers as broadcasts."""
    rule = rule_from({"dot_general": partial(thin.dense_layer, tuning)})
    return rewritten(small_arrays.kept_apart(tuning, rule), function)
