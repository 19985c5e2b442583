"""Griffe extensions that make refnn's docstrings ready for the reference."""

import inspect
import pkgutil
import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.M)
COLUMNS = re.compile(r"(?<=\n\n)(?:\w+ {2,}\S.*|Args:|Raises:)(?:\n.+)*")


class MadeAtRunTime(griffe.Extension):
    """Show `assign = _writer(...)` as the function that it is, with the docstring that it gets."""

    def on_members(self, *, obj, **_):
        if obj.is_class:
            names = list(getattr(running(obj), "__dict__", {}))
        else:
            names = [x for x in obj.exports or () if isinstance(x, str) and is_bare(obj, x)]
        for name in names:
            made, seen = vars(running(obj) or object).get(name), obj.members.get(name)
            if inspect.isfunction(made) and made.__doc__ and not (seen and seen.docstring):
                function = griffe.Function(name, parameters=parameters(made))
                function.docstring = griffe.Docstring(made.__doc__, parent=function)
                obj.set_member(name, function)

    def on_function_instance(self, *, func, **_):
        if func.decorators and not func.docstring and (text := running(func).__doc__):
            func.docstring = griffe.Docstring(text, parent=func)
        if any(decorator.callable_path.endswith(".arguments_of") for decorator in func.decorators):
            func.parameters = parameters(running(func))


class Fences(griffe.Extension):
    """Mark doctests and aligned lists as code. Markdown would quote the one and join the other."""

    def on_object(self, *, obj, **_):
        if obj.docstring and "```" not in obj.docstring.value:
            text = COLUMNS.sub(r"```text\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = EXAMPLE.sub(r"\n```pycon\n\g<0>\n```", text)


def is_bare(module, name):
    """Say whether the module assigns to this name, and writes no docstring below."""
    member = module.members.get(name)
    return isinstance(member, griffe.Attribute) and not member.docstring


def running(described):
    if ".cases." in described.path or ".recording." in described.path:
        return None
    try:
        return pkgutil.resolve_name(described.path)
    except (ImportError, AttributeError):  # it needs an extra, or belongs to an instance
        return None


def parameters(function):
    return griffe.Parameters(
        *(
            griffe.Parameter(
                name,
                kind=griffe.ParameterKind[parameter.kind.name.lower()],
                default=None if parameter.default is parameter.empty else repr(parameter.default),
            )
            for name, parameter in inspect.signature(function).parameters.items()
        )
    )
