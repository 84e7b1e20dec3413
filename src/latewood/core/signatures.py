"""Expansion of `**options: Unpack[SomeTypedDict]` into the signature and docstring that `help()` shows.

Editors and type checkers read the `TypedDict` itself. Its docstring describes each key once, under `Attributes:`, for
all the functions that take it.
"""

import re
from collections.abc import Callable
from inspect import Parameter, cleandoc, signature
from typing import Any, TypeVar, Unpack, get_args, get_origin

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def expand_options(function: FunctionT) -> FunctionT:
    """List each key of a function's `Unpack[...]` options in its `__signature__` and in its docstring's `Args:`.

    The function is modified in place and not wrapped, so calls cost nothing extra. Each option is shown with the
    default None, which means that it is not set.
    """
    declared_signature = signature(function)
    parameters = list(declared_signature.parameters.values())
    if not parameters or get_origin(parameters[-1].annotation) is not Unpack:
        return function
    [options_type] = get_args(parameters.pop().annotation)
    parameters += [
        Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in options_type.__annotations__.items()
    ]
    function.__signature__ = declared_signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    if function.__doc__:  # None under `python -OO`.
        function.__doc__ = _append_arguments(cleandoc(function.__doc__), extract_attribute_entries(options_type))
    return function


def extract_attribute_entries(options_type: type) -> str:
    """Return the indented entries of the `Attributes:` section, which must end the docstring of `options_type`."""
    return cleandoc(options_type.__doc__ or "").partition("Attributes:\n")[2]


def _append_arguments(docstring: str, entries: str) -> str:
    """Return `docstring` with `entries` at the end of its `Args:` section, which is added if there is none."""
    section = re.search(r"^Args:(\n +.+)+", docstring, re.MULTILINE)
    if section is None:
        return f"{docstring}\n\nArgs:\n{entries}"
    return f"{docstring[: section.end()]}\n{entries}{docstring[section.end() :]}"
