"""A Griffe extension that lists each key of `**options: Unpack[SomeTypedDict]` in the API reference.

Griffe reads the source, so it misses what `latewood.core.signatures` adds to a function at import.
"""

import pkgutil

import griffe


class ExpandOptions(griffe.Extension):
    """Gives a function the signature and the docstring that `help()` shows."""

    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        """Replace any `Unpack[...]` parameter of `func` with one keyword parameter for each key."""
        parameters = list(func.parameters)
        annotation = parameters[-1].annotation if parameters else None
        if not (isinstance(annotation, griffe.ExprSubscript) and annotation.canonical_path == "typing.Unpack"):
            return
        del func.parameters[parameters[-1].name]
        for key in list_typed_dict_keys(func.modules_collection[annotation.slice.canonical_path]):
            kind = griffe.ParameterKind.keyword_only
            parameter = griffe.Parameter(key.name, annotation=key.annotation, kind=kind, default="None")
            parameter.function = func
            func.parameters.add(parameter)
        func.docstring.value = pkgutil.resolve_name(func.path).__doc__


def list_typed_dict_keys(typed_dict: griffe.Class) -> list[griffe.Attribute]:
    """Return the keys of a `TypedDict`, those of its bases first."""
    inherited_keys = [key for base in typed_dict.resolved_bases for key in list_typed_dict_keys(base)]
    return [*inherited_keys, *(member for member in typed_dict.members.values() if member.is_attribute)]
