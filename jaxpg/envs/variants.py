"""Copies of a user's environment with something changed, so that the original never is."""

from types import MethodType
from typing import Any


def variant(env: Any, /, **attributes: Any) -> Any:
    """Unlike `copy.copy`, this works on frozen objects, properties and forwarding wrappers."""
    kind: Any = type(env)
    # With a class of its own, it is not equal to the original in the caches of jitted methods.
    other = object.__new__(type(kind)(kind.__name__, (kind,), dict.fromkeys(attributes)))
    for name, value in vars(env).items():
        is_own_method = isinstance(value, MethodType) and value.__self__ is env
        vars(other)[name] = MethodType(value.__func__, other) if is_own_method else value
    vars(other).update(attributes)
    return other
