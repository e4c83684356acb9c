"""What `compare` returns."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from relalign.data.readers.table import listing
from relalign.errors import InputError, check_choice
from relalign.similarity import display
from relalign.similarity.estimates import Estimate
from relalign.similarity.metrics import check_metrics
from relalign.similarity.roster import Key

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """The result of `compare`.

    `table` has a row for each pair and metric: a, b, metric, score, low, high (a 95% interval), p_value and null
    ("swap", "shift" or "none", and whether the data make that test invalid). `notes` says, a line each, how they were
    obtained and what they assume.
    """

    table: pd.DataFrame
    notes: list[str]
    _estimates: dict[str, dict[tuple[Key, Key], Estimate]] = field(default_factory=dict)

    def closer(self, a: Hashable, b: Hashable, *, than: Hashable) -> pd.DataFrame:
        """Is a closer to b than to a third space? For each metric: score(a, b) - score(a, than), with a 95% interval
        and a one-sided p-value. Both cover the trajectories and the seeds, and the two scores are paired in each.
        """
        couples = next(iter(self._estimates.values()), {})
        if not any(len(estimate.folds) for estimate in couples.values()):
            raise InputError("closer needs intervals; run compare with resamples above 0")
        names = list(dict.fromkeys(key[1] for couple in couples for key in couple))
        for name in (name for name in (a, b, than) if name not in names):
            raise InputError(f"unknown space {name!r}; choose from {listing([*map(repr, names)], 30)}")
        for own, other in [(0, 1), (1, 0)] if self._across else [(0, 0)]:
            asked = [((own, a), (other, name)) for name in (b, than)]
            found = [couple for x, y in asked for couple in [(x, y), (y, x)] if couple in couples]
            if len(set(found)) == 2:
                break
        else:
            fix = "one space of one set, and two of the other" if self._across else "three different spaces"
            raise InputError(f"{a!r} has no two scores with {b!r} and {than!r} to set apart; name {fix}")
        differences = {metric: own[found[0]] - own[found[1]] for metric, own in self._estimates.items()}
        rows = [(metric, d.value, *d.interval(), d.p_value()) for metric, d in differences.items()]
        table = pd.DataFrame(rows, columns=["metric", "difference", "low", "high", "p_value"])
        pairs = [(x[1], y[1]) for x, y in found]
        nulls = self.table["null"][[pair in pairs for pair in zip(self.table.a, self.table.b, strict=True)]]
        if len(signs := nulls.str.extract("(invalid.*)")[0].dropna()):
            table["warning"] = signs.iloc[0]
        return table

    @property
    def _across(self) -> bool:
        return any(b[0] for _, b in next(iter(self._estimates.values()), {}))

    def matrix(self, metric: str | None = None) -> pd.DataFrame:
        """One metric's scores, by default the first's: all spaces by all, or with `against` one set by the other."""
        own = self._rows(self.table.metric.iloc[0] if metric is None else [metric])  # type: ignore[list-item]
        sides = [own.a, own.b] if self._across else [[*own.a, *own.b]] * 2
        rows, columns = ({name: i for i, name in enumerate(dict.fromkeys(side))} for side in sides)
        values, i, j = np.ones((len(rows), len(columns))), [rows[a] for a in own.a], [columns[b] for b in own.b]
        values[i, j] = own.score
        if not self._across:
            values[j, i] = own.score
        return pd.DataFrame(
            values, *(pd.Index(list(side), own.a.dtype, tupleize_cols=False) for side in (rows, columns))
        )

    def plot(self, metrics: Iterable[str] | None = None) -> "Figure":
        """A heatmap for each metric, on one colour scale. `.savefig("name.pdf")` gives vector output."""
        return display.figure(self._matrices(metrics), not self._across)

    def to_latex(self, metrics: Iterable[str] | None = None) -> str:
        """The table, for the package booktabs; beyond 40 rows also for longtable."""
        return display.latex(self._rows(metrics))

    def _rows(self, metrics: Iterable[str] | None) -> pd.DataFrame:
        for metric in (chosen := list(self.table.metric.unique()) if metrics is None else check_metrics(metrics)):
            check_choice("metric of this comparison", metric, list(self.table.metric.unique()))
        return self.table[self.table.metric.isin(chosen)]

    def _matrices(self, metrics: Iterable[str] | None) -> dict[str, pd.DataFrame]:
        return {metric: self.matrix(metric) for metric in self._rows(metrics).metric.unique()}

    def __repr__(self) -> str:
        return "\n".join([display.formatted(self.table).to_string(index=False), "", *(f"- {x}" for x in self.notes)])

    def _repr_html_(self) -> str:
        return display.page(self._matrices(None), not self._across, self.table, self.notes)
