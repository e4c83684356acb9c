"""From `vary`, which gives the values of some settings, to the conditions: one for each combination of them."""

import ast
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from itertools import product
from typing import NamedTuple

import numpy as np

from relalign.errors import InputError

Label = bool | int | float | str  # what a table holds of a value
Vary = Mapping[str, Iterable] | str
EXAMPLE = '{"lr": [1e-3, 1e-2]}, or as text "lr=1e-3,1e-2"'


class Condition(NamedTuple):
    """One value for each varied name.

    Attributes:
        values: by name.
        labels: the same as numbers and words, for tables. A function goes by its name.

    Example:
        >>> conditions({"loss": ["mse", abs]})[1]
        Condition(values={'loss': <built-in function abs>}, labels={'loss': 'abs'})
    """

    values: dict[str, object]
    labels: dict[str, Label]


def conditions(vary: Vary) -> list[Condition]:
    """List every combination of the values. The first takes the first value of each name, and is the baseline.

    Args:
        vary: a list of values for each name, or a dict that gives each value a label. Or text for `parse_vary`.

    Returns:
        The conditions. The last name changes fastest.

    Example:
        >>> [condition.values for condition in conditions({"k": [8, 16], "lr": [0.1]})]
        [{'k': 8, 'lr': 0.1}, {'k': 16, 'lr': 0.1}]
    """
    if isinstance(vary, str):
        vary = parse_vary(vary)
    if not isinstance(vary, Mapping) or not vary:
        raise InputError(f"vary is {vary!r}; give a setting and its values, as in {EXAMPLE}")

    values_by_label = {name: _labelled(name, values) for name, values in vary.items()}
    combinations = []
    for chosen_labels in product(*values_by_label.values()):
        labels = dict(zip(vary, chosen_labels, strict=True))
        values = {name: values_by_label[name][label] for name, label in labels.items()}
        combinations.append(Condition(values, labels))
    return combinations


def check_two_or_more(vary: Vary) -> None:
    """Refuse a `vary` that leaves nothing to compare.

    Args:
        vary: as for `conditions`.

    Example:
        >>> check_two_or_more("lr=0.1")  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        relalign.errors.InputError: vary gives one condition, so there is nothing to compare; ...
    """
    if len(conditions(vary)) < 2:
        raise InputError("vary gives one condition, so there is nothing to compare; give two or more values")


def parse_vary(text: str) -> dict[str, list]:
    """Read `vary` as the command line gives it. The text is parsed, and never run.

    Args:
        text: a name, "=", and values between commas. A semicolon, a comma or a space starts the next name.

    Returns:
        The values by name: numbers, True and False, and otherwise words.

    Example:
        >>> parse_vary("lr=1e-3,1/100; optimizer=adam,sgd")
        {'lr': [0.001, 0.01], 'optimizer': ['adam', 'sgd']}
    """
    vary: dict[str, list] = {}
    for assignment in re.split(r"[;,\s]+(?=[\w.]+\s*=)", text.strip(" ;")):
        name, _, listed = assignment.partition("=")
        name = name.strip()
        words = [word.strip() for word in listed.split(",")]
        if not name or not all(words):
            raise InputError(f"vary is {text!r}; give a setting and its values, as in {EXAMPLE}")
        if name in vary:
            raise InputError(f"vary names {name} twice; give all its values in one list")
        vary[name] = [_value_of(word) for word in words]
    return vary


def _value_of(word: str) -> object:
    with suppress(ValueError, SyntaxError, TypeError):
        return ast.literal_eval(word)
    with suppress(ValueError, ZeroDivisionError):
        return float(Fraction(word))
    return word


def _labelled(name: str, values: object) -> dict[Label, object]:
    """The values of one name, each under its label."""
    is_a_list = isinstance(values, Iterable) and not isinstance(values, str | set)  # a set has no first value
    if not is_a_list:
        raise InputError(f"vary gives {name} the value {values!r}; give a list of values, the baseline first")
    if isinstance(values, Mapping):
        pairs = [(_label_of(label), _plain(value)) for label, value in values.items()]
    else:
        pairs = [(_label_of(value), _plain(value)) for value in values]  # type: ignore[attr-defined]
    if not pairs:
        raise InputError(f"vary gives {name} no value; give a list of values, the baseline first")

    by_label: dict[Label, object] = {}
    for number, (label, value) in enumerate(pairs, 1):
        if any(value is other or (label == known and not callable(value)) for known, other in by_label.items()):
            raise InputError(f"vary gives {name} the value {label!r} twice, which would be the same runs; give it once")
        if label in by_label:  # two functions of one name, such as two lambdas
            label = f"{label} {number}"
        by_label[label] = value
    return by_label


def _plain(value: object) -> object:
    """NumPy's numbers, as from `np.logspace`, become Python's."""
    return value.item() if isinstance(value, np.generic) else value


def _label_of(value: object) -> Label:
    value = _plain(value)
    if isinstance(value, Label):
        return value
    if callable(value):
        function = getattr(value, "func", value)  # a partial has no name of its own
        return getattr(function, "__name__", type(function).__name__).strip("<>")
    return str(value)
