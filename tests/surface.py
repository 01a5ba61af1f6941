"""What a program can rely on: public names, their members and arguments, and the commands' flags.

`python tests/surface.py > tests/released/vN-surface.json` records a release's.
"""

import dataclasses
import inspect
import json

import click

import pyro_eavae as ea
from pyro_eavae.cli import main


def arguments(function):
    """Each argument's kind and default, in order."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a plain exception class
        return {}
    return {each.name: [each.kind.name, default_of(each)] for each in parameters}


def default_of(parameter):
    return "required" if parameter.default is parameter.empty else repr(parameter.default)


def members(cls):
    """The methods, properties and fields that the package itself gives a class."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("pyro_eavae")]
    names = {name for base in ours for name in vars(base)} | set(getattr(cls, "model_fields", ()))
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    found = {name: getattr(cls, name, None) for name in sorted(names) if not name.startswith(("_", "model_config"))}
    return {name: arguments(member) if inspect.isroutine(member) else None for name, member in found.items()}


def flags(command):
    return {
        flag: {
            "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
            "repeats": parameter.multiple,
            "required": parameter.required,
            "choices": list(parameter.type.choices) if isinstance(parameter.type, click.Choice) else None,
        }
        for parameter in command.params
        for flag in parameter.opts + parameter.secondary_opts
    }


def surface():
    public = {name: getattr(ea, name) for name in ea.__all__}
    return {
        "arguments": {name: arguments(value) for name, value in public.items()},
        "members": {name: members(value) for name, value in public.items() if inspect.isclass(value)},
        "flags": {name: flags(command) for name, command in main.commands.items()},
    }


if __name__ == "__main__":
    print(json.dumps(surface()))
