"""The error for bad input. The command line prints it as one line, without a traceback."""

from collections.abc import Collection


class InputError(ValueError):
    """Input that cannot be used. The message names the cause and the fix."""


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Refuse a name that is not among the choices, and list them."""
    if not isinstance(name, str) or name not in choices:
        raise InputError(f"unknown {kind} {name!r}; choose from {', '.join(choices)}")


def check_new_name(kind: str, name: str, built_in: Collection[str]) -> None:
    """Refuse a name that is taken, or that could not stand in a comma-separated list or a file name."""
    if not isinstance(name, str) or not name.isidentifier():
        raise InputError(f"{name!r} cannot name a {kind}; use letters, digits and underscores")
    if name in built_in:
        raise InputError(f"{name!r} is a built-in {kind}; choose another name")
