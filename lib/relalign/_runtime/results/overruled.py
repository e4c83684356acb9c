"""Edits to a definition cell that have no effect, because a folder has kept a `-p` from an earlier run."""

from collections.abc import Mapping

from relalign.relative import METHODS, PAPER_METHOD
from relalign.study import define
from relalign.training import LOSSES, Job, mse

FOLLOWS_THE_CELL = (None, "default")


def overruled_edits(kept: Mapping[str, object]) -> list[str]:
    """A line for each kept setting that stands in place of something that the reader has edited."""
    edits_by_notebook = {"03": _edits_to_the_training(), "04": _edits_to_the_score()}
    lines = []
    for notebook, edits in edits_by_notebook.items():
        for name, edited_value in edits.items():
            kept_value = kept.get(name)
            if kept_value not in (*FOLLOWS_THE_CELL, edited_value):
                lines.append(
                    f"This folder has kept {name} = {kept_value} from an earlier run, so your edit to notebook "
                    f'{notebook} has no effect. Give `-p {name} default`, or put "{name}": "default" in `changes`.'
                )
    return lines


def _edits_to_the_training() -> dict[str, object]:
    edits = {name: value for name, value in define.current.optimization.items() if value != getattr(Job, name)}
    if LOSSES["default"] is not mse:
        edits["loss"] = LOSSES["default"]
    return edits


def _edits_to_the_score() -> dict[str, object]:
    method = METHODS["default"]
    score: dict[str, object] = {**define.current.score, "reference": method.reference}
    edits = {name: value for name, value in score.items() if value != getattr(PAPER_METHOD, name)}
    for part in ("normalize", "anchors", "similarity"):
        if getattr(method, part) is not getattr(PAPER_METHOD, part):
            edits["method"] = method
    return edits
