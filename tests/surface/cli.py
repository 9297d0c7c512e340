"""Each command, with its arguments and flags."""

import click

from covey.cli.app import covey


def commands(command=covey, path="covey"):
    yield path, command
    for name, each in sorted(getattr(command, "commands", {}).items()):
        yield from commands(each, f"{path} {name}")


def lines():
    for path, command in commands():
        arguments = [each for each in command.params if isinstance(each, click.Argument)]
        options = [each for each in command.params if isinstance(each, click.Option)]
        yield " ".join([path, *map(_argument, arguments)])
        yield from (f"    {_option(each)}" for each in sorted(options, key=lambda o: o.opts[-1]))


def _argument(argument):
    word = _value(argument, argument.name.upper()) + "..." * (argument.nargs == -1)
    return word if argument.required else f"[{word}]"


def _option(option):
    words = [", ".join(option.opts)]
    if not option.is_flag:
        words.append(_value(option, "VALUE"))
        if isinstance(option.default, str | int | float) and option.default != "":
            words.append(f"(default {option.default})")
    return " ".join(words + ["(repeatable)"] * option.multiple + ["(required)"] * option.required)


def _value(parameter, otherwise):
    if isinstance(parameter.type, click.Choice):
        return "|".join(parameter.type.choices)
    return (parameter.metavar or otherwise).strip("[].")
