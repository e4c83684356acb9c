"""The search space of a model, and the choices that its sweep made."""

import json

import pandas as pd

from relalign.errors import InputError, blame, check_choice
from relalign.models import MODELS, SEARCHES, TUNABLE, own_defaults
from relalign.study.define import current

COLUMNS = {"width": int, "k": int} | dict.fromkeys(("dropout", "lr", "radius", "leak", "ridge"), float)  # of format 1


def search_space(model: str, width: int) -> dict[str, list]:
    """The values that notebook 03 defines, with those that an added model brings in their place or beside them."""
    with blame("the search space", "search(model, width) returns a dict of lists"):
        space = {name: list(values) for name, values in current.search(model, width).items()} if current.search else {}
    for name, values in space.items():
        check_choice("hyperparameter", name, [*TUNABLE, *own_defaults(model)])
        if not values:
            raise InputError(f"the search space has no value for {name}; give one or more")
    if model in SEARCHES and not hasattr(MODELS[model], "func"):  # a whole model has no dropout unless it asks
        space.pop("dropout", None)
    return space | SEARCHES.get(model, {})


def best_choices(sweep: pd.DataFrame, system: str, model: str) -> dict:
    """The choices of the candidate with the lowest validation error."""
    candidates = sweep[(sweep.system == system) & (sweep.model == model)]
    if candidates.empty:
        raise InputError(f"the sweep has no {model} on {system}; run notebook 03 with them first")
    best = candidates.sort_values(["diverged", "val_mse", "trial"]).iloc[0]
    if "choices" in best:  # exact, where the columns are rounded
        return json.loads(best.choices)
    return {name: kind(best[name]) for name, kind in COLUMNS.items() if pd.notna(best.get(name))}
