"""Gives an algorithm's function its options as keywords: in its signature, and in its docstring."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ParamSpec, TypeVar, cast

from jaxpg.options import Options, check_keywords

Keywords = ParamSpec("Keywords")
SomeOptions = TypeVar("SomeOptions", bound=Options)
Result = TypeVar("Result")


def _with_arguments(docstring: str, options_type: Any) -> str:
    lines = [f"    {x.name}: {options_type.help_for(x.name)}" for x in fields(options_type)]
    summary, title, example = inspect.cleandoc(docstring).partition("Example:")
    return "\n".join([summary + "Args:", *lines, "", title + example])


def keywords_from(
    options_type: Callable[Keywords, SomeOptions],
) -> Callable[[Callable[[SomeOptions], Result]], Callable[Keywords, Result]]:
    """Decorates a function of one options object."""

    def decorate(build: Callable[[SomeOptions], Result]) -> Callable[Keywords, Result]:
        @functools.wraps(build)
        def factory(*args: Keywords.args, **keywords: Keywords.kwargs) -> Result:
            check_keywords(build.__name__, keywords)
            return build(cast(Any, options_type).from_keywords(*args, **keywords))

        result = inspect.signature(build).return_annotation
        signature = inspect.signature(options_type).replace(return_annotation=result)
        factory.__dict__["__signature__"] = signature
        factory.__doc__ = _with_arguments(build.__doc__ or "", options_type)
        return factory

    return decorate
