"""The figure of an ablation: every run, and under it the effect of each condition with its interval."""

from collections.abc import Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from relalign.study import plots, style

SPREAD = 0.5  # the width over which the models stand side by side at one condition


def draw_ablation(
    runs: pd.DataFrame, effects: pd.DataFrame, titles: Mapping[str, str], xlabel: str, notes: Sequence[str]
) -> Figure:
    """Draw two rows of panels for each system, with a column for each measure.

    Args:
        runs: an ablation's table of that name, with the text of each `condition`.
        effects: likewise.
        titles: by measure.
        xlabel: the varied names.
        notes: sentences for above the legend.

    Returns:
        The figure.

    Example:
        >>> import relalign as ra
        >>> result = ra.ablate("hopf", "esn", {"k": [8, 16]}, seeds=3, L=8, H=4, windows=100, ridge=1e-4)
        >>> runs, effects = (table.assign(condition=table.k.astype(str)) for table in (result.runs, result.effects))
        >>> len(draw_ablation(runs, effects, {"test_mse": "test MSE"}, "k", []).axes)
        2
    """
    systems = list(runs.system.unique())
    models = list(runs.model.unique())
    conditions = list(runs.condition.unique())

    def placed(table: pd.DataFrame) -> pd.DataFrame:
        shift = SPREAD * ((table.model.map(models.index) + 0.5) / len(models) - 0.5)
        return table.assign(x=table.condition.map(conditions.index) + shift)

    runs, effects = placed(runs), placed(effects)
    with style.temporarily(style.look() | style.REQUIRED):
        panel_width = max(2.6, 0.35 * len(conditions))
        figure, axes = plots.panels(2 * len(systems) * len(titles), len(titles), (panel_width, 2.5))
        grid = np.reshape(np.array(axes, dtype=object), (len(systems), 2, len(titles)))
        for system, (run_axes, effect_axes) in zip(systems, grid, strict=True):
            for measure, run_ax, effect_ax in zip(titles, run_axes, effect_axes, strict=True):
                _draw_runs(run_ax, runs[runs.system == system], measure)
                _draw_effects(effect_ax, effects[(effects.system == system) & (effects.measure == measure)], measure)
                _label_conditions(run_ax, conditions, "")
                _label_conditions(effect_ax, conditions, xlabel)
                run_ax.set(title=titles[measure], ylabel="")
            run_axes[0].set_ylabel(f"{plots.label(system)}: each run")
            effect_axes[0].set_ylabel("change from the baseline")

        keys = [plots.key("untrained", ":")] if "alignment_true" in titles else []
        if runs.diverged.any():
            keys.append(plots.key("diverged", marker="x"))
        if np.isinf(effects.low[effects.measure.isin(titles)].astype(float)).any():
            keys.append(plots.key("too few seeds for an interval", marker="o", mfc="white"))
        plots.model_legend(figure, models, keys, ncols=min(6, 1 + len(titles)), title=_plain("\n".join(notes)))
    plt.close(figure)  # so that a notebook shows it once, as the value of its cell
    return figure


def _draw_runs(ax: Axes, runs: pd.DataFrame, measure: str) -> None:
    """A point for each run, and a line through each model's mean. A cross along the top marks a diverged run."""
    palette = {model: plots.colour(model) for model in runs.model.unique()}
    markers = {model: plots.marker(model) for model in palette}
    by_model: dict = {"x": "x", "hue": "model", "palette": palette, "legend": False, "ax": ax}
    converged = runs[~runs.diverged].dropna(subset=measure)
    if len(converged):
        if measure.endswith("_mse") and (converged[measure] > 0).all():
            ax.set_yscale("log")  # on which seaborn's mean is the geometric one
        sns.scatterplot(converged, y=measure, style="model", markers=markers, s=14, alpha=0.6, linewidth=0, **by_model)
        sns.lineplot(converged, y=measure, errorbar=None, **by_model)
        if measure == "alignment_true":
            sns.lineplot(converged, y="alignment_untrained", errorbar=None, ls=":", **by_model)
    for run in runs[runs.diverged].itertuples():
        ax.plot(run.x, 0.98, "x", color=palette[run.model], transform=ax.get_xaxis_transform())


def _draw_effects(ax: Axes, effects: pd.DataFrame, measure: str) -> None:
    """The intervals are those of the table. seaborn's own would take the runs for independent."""
    ax.ticklabel_format(axis="y", scilimits=(-3, 4))
    sizes = effects.difference.abs()
    smallest = sizes[sizes > 0].min()
    if measure.endswith("_mse") and sizes.max() > 10 * smallest:
        # Errors span decades, and on a linear axis the largest effect would hide the rest.
        ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(smallest)))

    ax.axhline(0, color="0.3", lw=0.6)
    for model, rows in effects.groupby("model", sort=False):
        colour = plots.colour(str(model))
        marker = plots.marker(str(model))
        bounded, unbounded = rows[np.isfinite(rows.low)], rows[np.isinf(rows.low)]
        ax.plot(bounded.x, bounded.difference, marker, color=colour)
        ax.plot(unbounded.x, unbounded.difference, marker, color=colour, mfc="white")
        ax.vlines(bounded.x, bounded.low, bounded.high, color=colour)


def _label_conditions(ax: Axes, conditions: list[str], xlabel: str) -> None:
    is_crowded = len(conditions) * max(map(len, conditions)) > 28
    slant: dict = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    ax.set_xticks(range(len(conditions)), [_plain(condition) for condition in conditions], **slant)
    ax.set(xlim=(-0.5, len(conditions) - 0.5), xlabel=_plain(xlabel))


def _plain(text: str) -> str:
    """A dollar sign would start a formula."""
    return text.replace("$", r"\$")
