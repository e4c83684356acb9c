"""What `compare` returns."""

import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from relalign._runtime.atomic import write_atomic
from relalign.errors import InputError, check_choice
from relalign.toolkit import safe_csv
from relalign.toolkit.comparison import tables, validity
from relalign.toolkit.comparison.intervals import JackknifedScore
from relalign.toolkit.comparison.options import check_metrics
from relalign.toolkit.comparison.roster import ModelKey, ModelPair
from relalign.toolkit.readers.table import listing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from relalign.toolkit.comparison.heatmaps import Heatmaps


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`. It prints as what was read, its tables and its notes. Jupyter adds heatmaps.

    Attributes:
        table: A row for each pair and metric, with the columns a, b, metric, score, low, high (a 95% interval),
            p_value and null ("swap", "shift" or "none"). Where the data allow no valid test, low, high and p_value are
            NaN, and null gives the reason, as in "shift, invalid: drift".
        within: The same columns, between the seeds of each model that has several: a and b are both its name. With
            only two seeds, low and high are NaN.
        notes: How the numbers were obtained, and what they assume.
        readings: What each space was read as.

    Example:
        >>> from relalign import compare
        >>> z, noise = np.random.default_rng(0).normal(size=(2, 200, 3))
        >>> result = compare({"z": z, "near": z + 0.1 * noise, "far": z + 2 * noise}, metrics="cka")
        >>> bool(result.closer("z", "near", than="far").p_value.item() < 0.05)
        True
    """

    table: pd.DataFrame
    within: pd.DataFrame
    notes: list[str]
    _scores: dict[str, dict[ModelPair, JackknifedScore]]  # by metric, in the order of the table
    readings: list[str]

    def closer(self, a: Hashable, b: Hashable, *, than: Hashable) -> pd.DataFrame:
        """Ask whether `a` is closer to `b` than to a third space.

        Args:
            a: The name of a space. With `against`, it is taken from `spaces` if the three names allow that.
            b: The name of the space that may be the closer. If it is `a` again, it stands for the other seeds of `a`.
            than: The name of the third space.

        Returns:
            For each metric, the difference score(a, b) - score(a, than) with a 95% interval and a one-sided p-value.
            Both cover the trajectories and the seeds, and the two scores are paired in each. If either score has no
            valid test, the interval and the p-value are NaN, and a column `warning` says why.
        """
        with_b, with_third = self._pairs_to_subtract(a, b, than)
        rows = []
        for metric, scores in self._scores.items():
            difference = scores[with_b] - scores[with_third]
            if len(difference.without_fold) == 0:
                raise InputError("closer needs intervals; run compare with resamples above 0")
            both_rows = self._rows_of_pairs(metric, [with_b, with_third])

            # A difference rests on the same folds as its two scores, so it has an interval only if they both have.
            if both_rows.low.isna().any():
                low = high = p_value = np.nan
            else:
                low, high = difference.interval()
                p_value = difference.p_value()

            invalid_nulls = both_rows["null"][validity.is_invalid(both_rows)]
            warning = f"invalid: {validity.sign_in(invalid_nulls.iloc[0])}" if len(invalid_nulls) else ""
            rows.append([metric, difference.value, low, high, p_value, warning])

        table = pd.DataFrame(rows, columns=["metric", "difference", "low", "high", "p_value", "warning"])
        return table if (table.warning != "").any() else table.drop(columns="warning")

    def matrix(self, metric: str | None = None) -> pd.DataFrame:
        """One metric's scores, by default the first's: all models by all, or with `against` one set by the other.

        In the first case the diagonal holds the scores of `within`, and is NaN for a model with one seed.
        """
        if metric is None:
            metric = next(iter(self._scores))
        rows = self._choose_metrics(self._matrix_rows, [metric])
        return self._as_matrix(rows, rows.score, empty=np.nan)

    def plot(self, metrics: Iterable[str] | None = None) -> "Figure":
        """A heatmap of `matrix` for each of these metrics, or for all. A dagger marks a score without a valid test.

        `.savefig("name.pdf")` gives vector output.
        """
        return self._heatmaps(metrics).figure()

    def to_latex(self, metrics: Iterable[str] | None = None) -> str:
        """`table` and then `within`, for these metrics or all. It needs booktabs, and beyond 40 rows longtable."""
        return tables.as_latex(self._choose_metrics(self._all_rows, metrics))

    def to_csv(self, path: str | os.PathLike) -> None:
        """Save `table` and then `within`. Unlike pandas, this keeps a spreadsheet from running a name as a formula."""
        if not isinstance(path, str | os.PathLike):
            raise InputError(f'path is a {type(path).__name__}; give the name of a file, such as "alignment.csv"')
        write_atomic(Path(path).expanduser().absolute(), safe_csv.to_csv(self._all_rows))

    def __repr__(self) -> str:
        rows = tables.as_text(self._all_rows).to_string(index=False)
        notes = [f"- {note}" for note in self._notes_after_table]
        return "\n".join([*self.readings, "", rows, "", *notes]).lstrip("\n")

    def _repr_html_(self) -> str:
        return tables.as_html(self._all_rows, self._notes_after_table, self._heatmaps(None).html(), self.readings)

    @property
    def _notes_after_table(self) -> list[str]:
        """The notes, without the readings that are shown first."""
        return [note for note in self.notes if note not in self.readings]

    @property
    def _pairs(self) -> list[ModelPair]:
        """The pairs of models that were scored."""
        return list(next(iter(self._scores.values())))

    @property
    def _has_against(self) -> bool:
        """Whether one set of spaces was scored `against` another."""
        return any(b.is_against for _, b in self._pairs)

    @property
    def _all_rows(self) -> pd.DataFrame:
        """The rows of `table`, and then those of `within`."""
        return pd.concat([rows for rows in (self.table, self.within) if len(rows)], ignore_index=True)

    @property
    def _matrix_rows(self) -> pd.DataFrame:
        """The rows that have a cell in a matrix. One set by another has no diagonal for those of `within`."""
        return self.table if self._has_against else self._all_rows

    def _pairs_to_subtract(self, a: Hashable, b: Hashable, than: Hashable) -> tuple[ModelPair, ModelPair]:
        """The pair of a with b, and that of a with the third space, each in the order in which it was scored."""
        names = list(dict.fromkeys(model.name for pair in self._pairs for model in pair))
        for name in (a, b, than):
            if name not in names:
                raise InputError(f"unknown space {name!r}; choose from {listing([*map(repr, names)], 30)}")

        pair_of = {frozenset(pair): pair for pair in self._pairs}
        sides = [(False, True), (True, False)] if self._has_against else [(False, False)]
        for a_is_against, others_are_against in sides:
            model_a = ModelKey(a_is_against, a)
            with_b = pair_of.get(frozenset([model_a, ModelKey(others_are_against, b)]))
            with_third = pair_of.get(frozenset([model_a, ModelKey(others_are_against, than)]))
            if with_b and with_third and with_b != with_third:
                return with_b, with_third
        fix = "one space of one set, and two of the other" if self._has_against else "three different spaces"
        raise InputError(f"{a!r} has no two scores with {b!r} and {than!r} to set apart; name {fix}")

    def _rows_of_pairs(self, metric: str, pairs: list[ModelPair]) -> pd.DataFrame:
        """One metric's rows for these pairs."""
        rows = self._matrix_rows[self._matrix_rows.metric == metric]
        names = [(a.name, b.name) for a, b in pairs]
        return rows[[pair in names for pair in zip(rows.a, rows.b, strict=True)]]

    def _choose_metrics(self, rows: pd.DataFrame, metrics: Iterable[str] | None) -> pd.DataFrame:
        """The rows of these metrics, or of all. Within each pair of spaces they come in the order of `metrics`."""
        if metrics is None:
            return rows
        chosen = check_metrics(metrics)
        for metric in chosen:
            check_choice("metric of this comparison", metric, list(self._scores))

        rows = rows[rows.metric.isin(chosen)]
        pair_number = rows.groupby("metric").cumcount()
        metric_number = rows.metric.map(chosen.index)
        return rows.iloc[np.lexsort([metric_number, pair_number])]

    def _as_matrix(self, rows: pd.DataFrame, values: pd.Series, empty: float | bool) -> pd.DataFrame:
        """A value for each of one metric's rows, laid out as spaces by spaces. Cells without a row hold `empty`."""
        if self._has_against:
            names_down = list(dict.fromkeys(rows.a))
            names_along = list(dict.fromkeys(rows.b))
        else:
            names_down = names_along = list(dict.fromkeys([*rows.a, *rows.b]))

        row_of = {name: i for i, name in enumerate(names_down)}
        column_of = {name: j for j, name in enumerate(names_along)}
        i = [row_of[name] for name in rows.a]
        j = [column_of[name] for name in rows.b]
        matrix = np.full((len(names_down), len(names_along)), empty)
        matrix[i, j] = values
        if not self._has_against:
            matrix[j, i] = values

        index = pd.Index(names_down, rows.a.dtype, tupleize_cols=False)
        columns = pd.Index(names_along, rows.b.dtype, tupleize_cols=False)
        return pd.DataFrame(matrix, index, columns)

    def _heatmaps(self, metrics: Iterable[str] | None) -> "Heatmaps":
        from relalign.toolkit.comparison.heatmaps import Heatmaps  # Matplotlib and seaborn take a second to load

        shown_rows = self._choose_metrics(self._matrix_rows, metrics)
        scores = {}
        untested = {}
        for metric, rows in shown_rows.groupby("metric", sort=False):
            scores[metric] = self._as_matrix(rows, rows.score, empty=np.nan)
            untested[metric] = self._as_matrix(rows, validity.is_invalid(rows), empty=False).to_numpy()
        return Heatmaps(scores, untested, validity.footnote(shown_rows))
