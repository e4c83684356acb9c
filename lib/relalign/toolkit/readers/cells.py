"""Columns of text as numbers or as labels. A column's index says where each cell is."""

import re
import unicodedata
from collections import Counter

import numpy as np
import pandas as pd

from relalign.errors import InputError
from relalign.toolkit.readers.table import as_text
from relalign.toolkit.readers.times import DATE

NUMBER = re.compile(r"[-+−]?(?:\d+(?:[.,]\d+)*\.?|[.,]\d+)(?:[eEdD][-+−]?\d+)?")
MISSING = re.compile(r"|[-+]?(?:nan|inf(?:inity)?)|n/?a|<na>|nat|null|none|[-?.]|#(?!\d+$).*", re.IGNORECASE)


def holds_numbers(cells: pd.Series) -> bool:
    """Whether a column of text is one of numbers, though some cells may be broken."""
    head = cells[:300]
    return not DATE.match(head.iloc[0]) and (head.str.fullmatch(NUMBER).any() or head.str.fullmatch(MISSING).all())


def to_numbers(cells: pd.Series, title: str, unit: str, commas: bool = False) -> pd.Series:
    """`commas` says that a comma marks decimals for certain, where "1,234" could otherwise be a thousand."""
    if not (plain := cells.str.fullmatch(NUMBER) & (cells.str.count("[.,]") < 2)).all():
        cell = cells[~plain].iloc[0]
        place = f"{unit} {cells.index[plain.argmin()]}, {title} is {repr(cell[:40]) if cell else 'empty'}"
        if MISSING.fullmatch(cell):
            raise InputError(f"{place}; fill it in or remove the row")
        if NUMBER.fullmatch(cell):
            raise InputError(f"{place}; save the numbers without thousands separators")
        raise InputError(f"{place}, not a plain number; correct it, or name the channels with columns=[...]")
    if not commas and len(marked := cells[cells.str.contains(",")]):
        problem = f"the comma of {marked.iloc[0]!r} in {unit} {marked.index[0]} may mark decimals or thousands"
        raise InputError(f"{problem}; use decimal points and no thousands separators")
    return cells.str.translate(str.maketrans("−,dD", "-.ee")).astype(float)


def decimal_commas(columns: list[pd.Series], separator: str) -> bool:
    """Whether the commas of a table's columns of numbers mark decimals for certain. It must keep to one mark."""
    texts = [column for column in columns if column.dtype == object]
    if not (marked := [cell for column in texts for cell in column if "," in cell and NUMBER.fullmatch(cell)]):
        return False
    points = [cell for column in texts for cell in column if "." in cell]
    points += [f"{c.iloc[0]}" for c in columns if c.dtype.kind == "f" and not c.astype(str).str.contains("e").all()]
    if points and "." not in marked[0]:
        problem = f"{points[0]!r} has a point and {marked[0]!r} a comma"
        raise InputError(f"{problem}; use one decimal mark and no thousands separators")
    return separator == ";" or not all(re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", cell) for cell in marked)


def to_labels(column: pd.Series, unit: str) -> tuple[np.ndarray, list[str]]:
    """Trial labels as text, with 1 and 1.0 the same; and remarks on those that are spelled nearly alike."""
    labels = as_text(column).str.normalize("NFC")
    labels = labels.str.replace(r"^(-?\d+)[.,]0*$", r"\1", regex=True)

    def first_place(label: str) -> str:
        return f"{unit} {labels.index[(labels == label).argmax()]}"

    usual_spellings: dict[str, str] = {}
    remarks = []
    for label, row_count in Counter(labels).most_common():  # so the commonest spelling becomes the usual one
        if MISSING.fullmatch(label):
            raise InputError(f"{first_place(label)} has no trial label; give every row one")
        simplified = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        usual = usual_spellings.setdefault(simplified, label)
        if label == usual:
            continue
        if row_count == 1:
            raise InputError(f"{first_place(label)} has the trial {label!r} and others {usual!r}; spell it one way")
        remarks.append(f"{usual!r} and {label!r} count as two trials; if they are one, spell it one way")
    return labels.to_numpy(str), remarks[:3]
