"""The parser keeps the last of a flag's values in silence, so differing ones are refused before it runs."""

from typing import Any

from tiltlm_engine.base.errors import TiltError


def check_repeats(command: Any, arguments: list[str]) -> None:
    words = iter(arguments)
    while hasattr(command, "commands"):
        if not (command := command.commands.get(next(words, ""))):
            return
    valued = [own for own in command.params if own.param_type_name == "option" and not own.is_flag]
    options, given = {name: own for own in valued for name in own.opts}, dict[str, str]()
    for word in iter(lambda: next(words, "--"), "--"):
        name, joined, value = word.partition("=") if word.startswith("--") else (word[:2], word[2:], word[2:])
        if option := options.get(name):
            value = value if joined else next(words, "")
            if not option.multiple and (first := given.setdefault(option.name, value)) != value:
                raise TiltError(f"{name} takes one value, and is given both {first!r} and {value!r}")
