"""`public_api`, the decorator of public functions, and its run-time check of argument types."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from inspect import Parameter, signature
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

from latewood.core.errors import LatewoodError
from latewood.core.frames import is_from_pandas, mark_from_pandas
from latewood.core.signatures import expand_options

ParamsT = ParamSpec("ParamsT")
ReturnT = TypeVar("ReturnT")

# How an error message describes a type, by the type's name.
_TYPE_DESCRIPTIONS = {
    "Fold": "a fold, as in latewood.split(...).fold",
    "Split": "what latewood.split returns",
    "PathLike": "a path",
    "int": "an integer",
    "float": "a number",
    "str": "text",
    "Mapping": "a dict",
}
# The wider type that is accepted for an annotation, so that NumPy scalars and arrays pass.
_ACCEPTED_TYPES: dict[type, type] = {int: Integral, float: Real, Sequence: Iterable}
# The unions of built-in types that are checked, apart from None.
_CHECKED_BUILTIN_UNIONS = ({int}, {float}, {str}, {Mapping}, {str, Sequence})


def public_api(function: Callable[ParamsT, ReturnT]) -> Callable[ParamsT, ReturnT]:
    """Wrap a public function or method.

    The wrapper raises `LatewoodError` for arguments that do not match the signature or its annotations. If the input
    came from pandas, it marks the result so that `to_frame()` returns pandas too. `help()` lists each key of any
    `**options: Unpack[...]`.
    """
    declared_signature = signature(function)
    parameters = declared_signature.parameters

    @wraps(function)
    def call_checked(*args: ParamsT.args, **kwargs: ParamsT.kwargs) -> ReturnT:
        try:
            arguments = declared_signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise LatewoodError(
                f"{function.__name__}() got invalid arguments: {error}.", f"It takes {_format_parameters(parameters)}."
            ) from None
        for name, value in arguments.items():
            check_type(name, value, parameters[name].annotation)
        result = function(*args, **kwargs)
        # Data frame arguments take precedence. Without any, the result inherits the marker of a fold or a result.
        frames = [value for value in arguments.values() if hasattr(type(value), "head")]
        if any(map(is_from_pandas, frames or arguments.values())):
            mark_from_pandas(result)
        return result

    return expand_options(call_checked)


def _format_parameters(parameters: Mapping[str, Parameter]) -> str:
    names = [
        "the options that help() lists" if parameter.kind is Parameter.VAR_KEYWORD else name
        for name, parameter in parameters.items()
        if name != "self"
    ]
    return ", ".join(names)


def check_type(name: str, value: Any, annotation: Any) -> None:
    """Raise `LatewoodError` if `value`, the argument `name`, does not match `annotation`.

    Only latewood's classes, paths, strings, lists of names, dicts and numbers are checked. Values with any other
    annotation are left to the code that parses them.

    Args:
        name: The parameter's name, for the error message.
        value: The argument that was passed.
        annotation: The parameter's type annotation, which may be a union.
    """
    union_members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    types = [get_origin(member) or member for member in union_members]
    if Any in types or not all(isinstance(type_, type) for type_ in types):
        return
    if set(types) - {NoneType} in _CHECKED_BUILTIN_UNIONS:
        described_types = types[:1]
    else:
        described_types = [type_ for type_ in types if type_ is os.PathLike or type_.__module__.startswith("latewood.")]
    if described_types and not isinstance(value, tuple(_ACCEPTED_TYPES.get(type_, type_) for type_ in types)):
        descriptions = [_TYPE_DESCRIPTIONS.get(type_.__name__, f"a {type_.__name__}") for type_ in described_types]
        raise LatewoodError(f"{name} is of type {type(value).__name__}.", f"Give {' or '.join(descriptions)}.")
