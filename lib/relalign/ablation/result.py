"""What an ablation found: a table of its runs, a table of its effects, and the ways to show them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from relalign.ablation.effects import MEASURES, Scores, paired_effects, runs_table, score_cell
from relalign.ablation.planning import Cell
from relalign.errors import check_choice
from relalign.toolkit.comparison.tables import MOST_TABULAR_ROWS, latex_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

USUAL_MEASURES = ("test_mse", "alignment_true", "alignment_seeds", "alignment_models")
MEASURE_NAMES = {
    "val_mse": "validation MSE",
    "test_mse": "test MSE",
    "alignment_true": "alignment with the true system",
    "alignment_untrained": "alignment before training",
    "alignment_seeds": "alignment with other seeds",
    "alignment_models": "alignment with other models",
}
LATEX_HEADS = {
    "val_mse": "Validation MSE",
    "test_mse": "Test MSE",
    "alignment_true": "Alignment: true system",
    "alignment_untrained": "Alignment: untrained",
    "alignment_seeds": "Alignment: seeds",
    "alignment_models": "Alignment: models",
}


@dataclass(frozen=True, eq=False, repr=False)
class Ablation:
    """The result of `ablate`. Its two tables are all that `plot` and `to_latex` need.

    Attributes:
        runs: a row for each run: `system`, `model`, `seed`, a column for each varied name, `val_mse`, `test_mse`, its
            alignment with the true system after and before training (`alignment_true`, `alignment_untrained`), with
            its model's other seeds (`alignment_seeds`) and with the other models (`alignment_models`), and `diverged`.
            If the seeds have their own draws of the data, a last column `draw` has each run's.
        effects: a row for each system, model, later condition and `measure`: the mean `difference` from the first
            condition, paired by seed; its 95% interval, `low` to `high`; and the number of `seeds` that it rests on.
        cells: for each system and condition, the `Run`s themselves, to measure more.

    Example:
        >>> import relalign as ra
        >>> result = ra.ablate("hopf", "esn", {"k": [8, 16]}, seeds=3, L=8, H=4, windows=100, ridge=1e-4)
        >>> result.effects.columns.tolist()
        ['system', 'model', 'k', 'measure', 'difference', 'low', 'high', 'seeds']
    """

    runs: pd.DataFrame
    effects: pd.DataFrame
    cells: Sequence[Cell] = ()

    @classmethod
    def of(cls, cells: Sequence[Cell]) -> "Ablation":
        """Score trained cells. The first of each system is its baseline."""
        tables = []
        effects = []
        baselines: dict[str, Scores] = {}
        for cell in cells:
            scores = score_cell(cell)
            tables.append(runs_table(cell, scores))
            if cell.system in baselines:
                rows = paired_effects(baselines[cell.system], scores)
                effects += [{"system": cell.system} | cell.labels | row for row in rows]
            else:
                baselines[cell.system] = scores

        runs = pd.concat(tables, ignore_index=True)
        draws = [draw.number for cell in cells for draw in cell.draws]
        if any(draws):
            runs["draw"] = draws

        columns = ["system", "model", *cells[0].labels, "measure", "difference", "low", "high", "seeds"]
        return cls(runs, pd.DataFrame(effects, columns=columns), cells)

    @property
    def varied(self) -> list[str]:
        """The names that were varied."""
        columns = list(self.effects.columns)
        return columns[columns.index("model") + 1 : columns.index("measure")]

    def plot(self, measures: Iterable[str] | None = None) -> "Figure":
        """For each system, a row of panels with every run, over a row with the effects and their intervals.

        `measures` chooses the columns. By default they are the test error and the three alignments after training.
        `.savefig("name.pdf")` gives vector output.
        """
        from relalign.ablation.drawing import draw_ablation  # seaborn is slow to import

        titles = {measure: MEASURE_NAMES[measure] for measure in self._chosen(measures)}
        runs, effects = self._with_conditions()
        return draw_ablation(runs, effects, titles, ", ".join(self.varied), self._notes())

    def to_latex(self, measures: Iterable[str] | None = None) -> str:
        """The effects as a LaTeX table, with a column for each measure, chosen as in `plot`.

        An effect whose interval excludes zero is bold. It needs booktabs, and beyond 40 lines longtable.
        """
        chosen = self._chosen(measures)
        _, effects = self._with_conditions()
        names = ["system", "model", "condition"] if effects.system.nunique() > 1 else ["model", "condition"]
        heads = [*(name.title() for name in names[:-1]), latex_text(", ".join(self.varied))]
        heads += [LATEX_HEADS[measure] for measure in chosen]

        # Each effect takes two lines, the difference over its interval, so that four measures fit across a page.
        body = []
        for labels, rows in _in_order_of_models(effects).groupby(names, sort=False):
            by_measure = rows.set_index("measure").loc[chosen]
            differences, intervals = zip(*map(_latex_effect, by_measure.itertuples()), strict=True)
            body.append(" & ".join([*map(latex_text, labels), *differences]) + r" \\")
            body.append(" & ".join([*[""] * len(names), *intervals]) + r" \\")

        environment = "longtable" if len(body) > MOST_TABULAR_ROWS else "tabular"
        lines = [rf"\begin{{{environment}}}{{{'l' * len(names)}{'c' * len(chosen)}}}", r"\toprule"]
        lines += [" & ".join(map(_latex_head, heads)) + r" \\", r"\midrule"]
        if environment == "longtable":
            lines.append(r"\endhead")
        lines += [*body, r"\bottomrule"]
        for note in self._notes():
            lines.append(rf"\multicolumn{{{len(heads)}}}{{l}}{{\footnotesize {latex_text(note)}}} \\")
        lines.append(rf"\end{{{environment}}}")
        return "\n".join(lines) + "\n"

    def __repr__(self) -> str:
        shown = _in_order_of_models(self.effects[self.effects.measure.isin(self._chosen(None))])
        table = shown.to_string(index=False, float_format="{:z.3g}".format)
        return "\n".join([table, "", *self._notes()])

    def _chosen(self, measures: Iterable[str] | None) -> list[str]:
        """By default, a measure that no run has is left out: a single model aligns with no other model."""
        if measures is None:
            return [measure for measure in USUAL_MEASURES if self.runs[measure].notna().any()]
        chosen = [measures] if isinstance(measures, str) else list(measures)
        for measure in chosen or [""]:
            check_choice("measure", measure, MEASURES)
        return list(dict.fromkeys(chosen))

    def _with_conditions(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Both tables, with each row's values of the varied names as one text in the column `condition`."""
        texts = {name: _as_texts(self.runs[name]) for name in self.varied}

        def with_condition(table: pd.DataFrame) -> pd.DataFrame:
            by_name = [[texts[name].get(value, "None") for value in table[name]] for name in self.varied]
            return table.assign(condition=[", ".join(parts) for parts in zip(*by_name, strict=True)])

        return with_condition(self.runs), with_condition(self.effects)

    def _notes(self) -> list[str]:
        """What a reader needs to know beside the numbers."""
        runs, _ = self._with_conditions()
        baseline = f"{', '.join(self.varied)} = {runs.condition.iloc[0]}"
        seed_count = runs.seed.nunique()
        notes = [f"Differences from {baseline}, paired by seed."]
        if seed_count == 1:
            notes.append("One seed gives no interval.")
        elif "draw" not in runs:
            notes.append(f"95% intervals over {seed_count} seeds of training, on one draw of the data.")
        else:
            notes.append(f"95% intervals over {seed_count} seeds, each with its own draw of the data.")
            for system in runs.system[runs.draw != runs.seed].unique():
                notes.append(f"On {system}, the seeds share one draw.")
        if runs.diverged.any():
            notes.append(f"{runs.diverged.sum()} of {len(runs)} runs diverged. Their pairs are left out.")
        return notes


def _as_texts(column: pd.Series) -> dict[object, str]:
    """A short text for each value of a column. Numbers get as many digits as it takes to tell them apart."""
    values = column.dropna().drop_duplicates().tolist()
    for digits in range(4, 18):
        texts = {value: f"{value:.{digits}g}" if isinstance(value, float) else str(value) for value in values}
        if len(set(texts.values())) == len(values):
            break
    return texts


def _in_order_of_models(effects: pd.DataFrame) -> pd.DataFrame:
    """The rows of each system and model together."""
    groups = effects.groupby(["system", "model"], sort=False).ngroup()
    return effects.iloc[np.argsort(groups.to_numpy(), kind="stable")]


def _latex_head(head: str) -> str:
    """A head of ours with a colon stands on two lines."""
    if head not in LATEX_HEADS.values() or ": " not in head:
        return head
    return r"\shortstack{" + head.replace(": ", r":\\") + "}"


def _latex_effect(effect: tuple) -> tuple[str, str]:
    """The cells of a difference and of its interval."""
    difference, low, high = effect.difference, effect.low, effect.high  # type: ignore[attr-defined]
    if np.isnan(difference):
        return "--", ""
    if not np.isfinite(low):
        return f"${_latex_number(difference, 2)}$", ""

    # Two significant digits, so that a small limit never reads as zero; more, if the interval is narrower than that.
    width = high - low
    digits = int(np.clip(np.log10(abs(difference) / width) + 2, 2, 6)) if difference and width else 2
    number, lower, upper = (_latex_number(value, digits) for value in (difference, low, high))
    if low > 0 or high < 0:
        number = rf"\mathbf{{{number}}}"
    return f"${number}$", rf"{{\scriptsize $[{lower}, {upper}]$}}"


def _latex_number(value: float, digits: int) -> str:
    if value == 0:
        return "0"
    mantissa, _, exponent = f"{value:#.{digits}g}".partition("e")
    mantissa = mantissa.removesuffix(".")
    return rf"{mantissa}{{\cdot}}10^{{{int(exponent)}}}" if exponent else mantissa
