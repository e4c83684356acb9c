"""What `compare` returns."""

import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from relalign._runtime.atomic import write_atomic
from relalign.errors import InputError, check_choice
from relalign.toolkit import safe_csv
from relalign.toolkit.readers.table import listing
from relalign.toolkit.similarity import display, validity
from relalign.toolkit.similarity.estimates import Estimate
from relalign.toolkit.similarity.metrics import check_metrics
from relalign.toolkit.similarity.roster import Couple

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`.

    `table` has a row for each pair and metric: a, b, metric, score, low, high (a 95% interval), p_value and null
    ("swap", "shift" or "none"). Where the data allow no valid test, low, high and p_value are NaN, and null gives the
    reason, as in "shift, invalid: drift". `notes` says how the numbers were obtained and what they assume.
    """

    table: pd.DataFrame
    notes: list[str]
    _estimates: dict[str, dict[Couple, Estimate]] = field(default_factory=dict)

    def closer(self, a: Hashable, b: Hashable, *, than: Hashable) -> pd.DataFrame:
        """Is a closer to b than to a third space? For each metric: score(a, b) - score(a, than), with a 95% interval
        and a one-sided p-value. Both cover the trajectories and the seeds, and the two scores are paired in each.

        If either score has no valid test, the interval and the p-value are NaN, and a column `warning` says why.
        With `against`, a is taken from `spaces` if the three names allow it, and otherwise from `against`.
        """
        with_b, with_other = self._couples_to_set_apart(a, b, than)
        rows = []
        for metric, estimates in self._estimates.items():
            difference = estimates[with_b] - estimates[with_other]
            if len(difference.folds) == 0:
                raise InputError("closer needs intervals; run compare with resamples above 0")
            both_scores = self._rows_of_couples(metric, [with_b, with_other])

            # A difference rests on the same folds as its two scores, so it has an interval only if they both have.
            if both_scores.low.isna().any():
                low, high, p_value = np.nan, np.nan, np.nan
            else:
                low, high = difference.interval()
                p_value = difference.p_value()

            invalid_nulls = both_scores["null"][validity.is_invalid(both_scores)]
            warning = f"invalid: {validity.sign_in(invalid_nulls.iloc[0])}" if len(invalid_nulls) else ""
            rows.append([metric, difference.value, low, high, p_value, warning])

        table = pd.DataFrame(rows, columns=["metric", "difference", "low", "high", "p_value", "warning"])
        return table if (table.warning != "").any() else table.drop(columns="warning")

    def matrix(self, metric: str | None = None) -> pd.DataFrame:
        """One metric's scores, by default the first's: all spaces by all, or with `against` one set by the other."""
        rows = self._rows([self.table.metric.iloc[0] if metric is None else metric])
        return self._as_matrix(rows, rows.score, diagonal=1.0)

    def plot(self, metrics: Iterable[str] | None = None) -> "Figure":
        """A heatmap for each metric, on one colour scale. A dagger marks a score that has no valid test.

        `.savefig("name.pdf")` gives vector output.
        """
        return display.figure(self._heatmaps(metrics))

    def to_latex(self, metrics: Iterable[str] | None = None) -> str:
        """The table, for the package booktabs; beyond 40 rows also for longtable."""
        return display.latex(self._rows(metrics))

    def to_csv(self, path: str | os.PathLike) -> None:
        """Save the table. Unlike pandas, this keeps a spreadsheet from running a name such as "=1+1" as a formula."""
        if not isinstance(path, str | os.PathLike):
            raise InputError(f'path is a {type(path).__name__}; give the name of a file, such as "alignment.csv"')
        write_atomic(Path(path).expanduser().absolute(), safe_csv.to_csv(self.table))

    def __repr__(self) -> str:
        lines = [display.formatted(self.table).to_string(index=False), ""]
        lines += [f"- {note}" for note in self.notes]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return display.page(self._heatmaps(None), self.table, self.notes)

    @property
    def _couples(self) -> list[Couple]:
        return list(next(iter(self._estimates.values()), {}))

    @property
    def _across(self) -> bool:
        """Whether one set of spaces was scored `against` another."""
        return any(side == 1 for _, (side, _) in self._couples)

    def _couples_to_set_apart(self, a: Hashable, b: Hashable, than: Hashable) -> tuple[Couple, Couple]:
        """The scored couples of a with b, and of a with the third space, each in the order in which it was scored."""
        couples = self._couples
        names = list(dict.fromkeys(name for couple in couples for _, name in couple))
        for name in (a, b, than):
            if name not in names:
                raise InputError(f"unknown space {name!r}; choose from {listing([*map(repr, names)], 30)}")

        possible_sides = [(0, 1), (1, 0)] if self._across else [(0, 0)]
        for side_of_a, side_of_others in possible_sides:
            matches = []
            for other in (b, than):
                keys = {(side_of_a, a), (side_of_others, other)}
                matches += [couple for couple in couples if set(couple) == keys]
            if len(set(matches)) == 2:
                return matches[0], matches[1]
        fix = "one space of one set, and two of the other" if self._across else "three different spaces"
        raise InputError(f"{a!r} has no two scores with {b!r} and {than!r} to set apart; name {fix}")

    def _rows_of_couples(self, metric: str, couples: list[Couple]) -> pd.DataFrame:
        rows = self._rows([metric])
        names = [(name_a, name_b) for (_, name_a), (_, name_b) in couples]
        return rows[[pair in names for pair in zip(rows.a, rows.b, strict=True)]]

    def _rows(self, metrics: Iterable[str] | None) -> pd.DataFrame:
        """The rows of these metrics, or of all. Within each pair of spaces they come in the order of `metrics`."""
        if metrics is None:
            return self.table
        chosen = check_metrics(metrics)
        for metric in chosen:
            check_choice("metric of this comparison", metric, list(self.table.metric.unique()))

        rows = self.table[self.table.metric.isin(chosen)]
        pair_number = rows.groupby("metric").cumcount()
        metric_number = rows.metric.map(chosen.index)
        return rows.iloc[np.lexsort([metric_number, pair_number])]

    def _as_matrix(self, rows: pd.DataFrame, values: pd.Series, diagonal: float | bool) -> pd.DataFrame:
        """A value for each of one metric's rows, laid out as spaces by spaces."""
        if self._across:
            names_down = list(dict.fromkeys(rows.a))
            names_along = list(dict.fromkeys(rows.b))
        else:
            names_down = names_along = list(dict.fromkeys([*rows.a, *rows.b]))

        row_of = {name: i for i, name in enumerate(names_down)}
        column_of = {name: j for j, name in enumerate(names_along)}
        i = [row_of[name] for name in rows.a]
        j = [column_of[name] for name in rows.b]
        matrix = np.full((len(names_down), len(names_along)), diagonal)
        matrix[i, j] = values
        if not self._across:
            matrix[j, i] = values

        index = pd.Index(names_down, rows.a.dtype, tupleize_cols=False)
        columns = pd.Index(names_along, rows.b.dtype, tupleize_cols=False)
        return pd.DataFrame(matrix, index, columns)

    def _heatmaps(self, metrics: Iterable[str] | None) -> display.Heatmaps:
        shown_rows = self._rows(metrics)
        scores, untested = {}, {}
        for metric, rows in shown_rows.groupby("metric", sort=False):
            scores[metric] = self._as_matrix(rows, rows.score, diagonal=np.nan)
            untested[metric] = self._as_matrix(rows, validity.is_invalid(rows), diagonal=False).to_numpy()
        return display.Heatmaps(scores, untested, display.why_untested(shown_rows))
