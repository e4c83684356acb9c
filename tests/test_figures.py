"""What the figures plot, against the tables that they are drawn from."""

import inspect
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.stats import gmean, spearmanr

import relalign as ra
from relalign.study import plots

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parent / "format1" / "study"
SETUP = ["parameters", "setup"]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def published(lab):
    """Notebook 07 on the published study, with its functions defined and nothing drawn."""
    return lab.run("07", profile=None, tags=SETUP)


@pytest.fixture
def saved_figures(monkeypatch):
    """The figures that a study saves. Each is laid out, but its files are left empty."""
    figures = []

    def lay_out(figure):
        figure.draw_without_rendering()
        figures.append(figure)
        return {"png": b""}

    monkeypatch.setattr(plots, "render", lay_out)
    return figures


def draw(kernel, function, system=None, **options):
    """Call a function of the notebook with the tables that it names, for one system if that is given."""
    names = [name for name in inspect.signature(function).parameters if name not in options]
    tables = {name: kernel.study.table(name) for name in names}
    if system:
        tables = {name: table[table.system == system] for name, table in tables.items()}
    return function(**tables, **options)


def rows(kernel, table, **wanted):
    table = kernel.study.table(table)
    for column, value in wanted.items():
        table = table[table[column] == value]
    return table


def cells_by_name(ax):
    """A heatmap's values, by the names that its axes give the row and the column."""
    row_names = [text.get_text() for text in ax.get_yticklabels()]
    column_names = [text.get_text() for text in ax.get_xticklabels()]
    return pd.DataFrame(ax.collections[0].get_array(), row_names, column_names)


def legend_entries(figure):
    [legend] = figure.legends
    return {text.get_text(): handle for text, handle in zip(legend.texts, legend.legend_handles, strict=True)}


def line_labelled(ax, label):
    [line] = [line for line in ax.lines if line.get_label() == label]
    return line


def test_figure_1_draws_the_models_of_its_legend_and_every_score(published):
    figure = draw(published, published.draw_alignment, "hopf")
    _, absolute, relative, heatmap = figure.axes

    colours = {name: handle.get_color() for name, handle in legend_entries(figure).items()}
    assert list(colours) == ["MLP", "GRU", "Transformer", "ESN"]
    for ax, space in [(absolute, "absolute"), (relative, "relative")]:
        assert {line.get_color() for line in ax.lines} == set(colours.values())
        first_gru_line = next(line for line in ax.lines if line.get_color() == colours["GRU"])
        points = rows(published, "embeddings", system="hopf", model="gru", space=space, trajectory=0)
        np.testing.assert_array_equal(first_gru_line.get_xydata(), points[["c1", "c2"]])

    cells = cells_by_name(heatmap)
    assert cells.shape == (11, 11)
    for pair in rows(published, "alignment", system="hopf").itertuples():
        assert cells.loc[plots.label(pair.a), plots.label(pair.b)] == pair.score


def test_the_colour_scale_clips_no_score_and_leaves_room_for_the_middle_ones(published):
    scores = published.study.table("alignment").score
    scale = published.alignment_scale(scores)
    colours = scale(np.unique(scores))
    assert colours[0] == 0 and colours[-1] <= 1 and (np.diff(colours) > 0).all()
    assert scale(0.8) - scale(0.5) > 0.25


def test_figure_2_shows_each_candidate_and_the_rank_correlations(published):
    _, candidates, correlations = draw(published, published.draw_alignment_and_error).axes
    sweep = rows(published, "sweep", system="lorenz", diverged=False)
    np.testing.assert_allclose(candidates.collections[0].get_offsets(), sweep[["alignment_true", "val_mse"]])

    for bar, (_, of_model) in zip(correlations.patches, sweep.groupby("model", sort=False), strict=True):
        assert bar.get_width() == pytest.approx(spearmanr(of_model.alignment_true, of_model.val_mse).statistic)


def test_a_squeezed_error_axis_shows_every_error_in_order_and_gives_the_main_ones_most_of_the_room(published):
    ax = plt.figure().subplots()
    published.error_axis(ax, [1e-3, 1, np.nan], [1e-14, 1e-9, np.inf])
    heights = (ax.transScale + ax.transLimits).transform([(0, error) for error in (1e-14, 1e-9, 1e-3, 1)])[:, 1]
    assert (np.diff([0, *heights, 1]) > 0).all()
    assert heights[3] - heights[2] > 0.6


def test_figure_3_shows_the_pair_of_median_alignment(published):
    latents = published.study.latents("lorenz")
    spaces = [z for (_, seed), z in latents.trained.items() if seed == 0]
    scores = [ra.alignment_score(a, b, latents.anchors) for i, a in enumerate(spaces) for b in spaces[:i]]

    figure = published.draw_overview(published.study.table("runs"), {"lorenz": latents})
    [histogram] = [ax for ax in figure.axes if ax.get_title() == "3. alignment"]
    assert histogram.lines[0].get_xdata()[0] == pytest.approx(np.median(scores))
    assert sum(bar.get_height() for bar in histogram.patches) == len(latents.past)


def test_figure_4_has_the_mean_score_and_the_median_spread_over_pairs(published):
    score_panel, spread_panel = draw(published, published.draw_anchor_curves).axes
    for label, kind, trained in [
        ("shared anchors", "shared", True),
        ("disjoint anchors", "disjoint", True),
        ("shared anchors, untrained", "shared", False),
    ]:
        pairs = rows(published, "anchor_pairs", system="lorenz", anchors=kind, trained=trained, K=16)
        assert dict(line_labelled(score_panel, label).get_xydata())[16] == pytest.approx(pairs.score.mean())
        assert dict(line_labelled(spread_panel, label).get_xydata())[16] == pytest.approx(pairs.sd.median())


def test_a_path_of_figure_5_ends_at_the_mean_of_the_final_runs_of_its_family(published):
    [ax] = draw(published, published.draw_training_paths, "hopf").axes
    runs = rows(published, "runs", system="hopf", diverged=False)
    mlps = runs[runs.model.isin(["mlp", "koopman_mlp", "node_mlp"])]
    end = ax.lines[0].get_xydata()[-1]
    np.testing.assert_allclose(end, [mlps.alignment_true.mean(), gmean(mlps.test_mse)], rtol=1e-4)


def test_figure_7_keeps_a_diverged_run_out_of_the_median(published):
    runs = rows(published, "runs", system="lorenz").copy()
    worst = runs.test_mse[runs.model == "mlp"].idxmax()
    runs.loc[worst, "diverged"] = True

    figure = published.draw_test_errors(runs)
    [ax] = figure.axes
    finished = runs.drop(index=worst)
    places, errors = ax.collections[0].get_offsets().T
    names = [text.get_text() for text in ax.get_xticklabels()]
    assert [names[round(place)] for place in places] == list(finished.model.map(plots.label))
    np.testing.assert_allclose(errors, finished.test_mse)

    [crosses] = [line for line in ax.lines if line.get_marker() == "x"]
    assert list(crosses.get_ydata()) == [runs.test_mse[worst]] and "diverged" in legend_entries(figure)
    assert line_labelled(ax, "median").get_ydata()[0] == finished.test_mse[finished.model == "mlp"].median()


def test_figure_8_has_trained_and_untrained_scores_on_a_scale_that_says_it_is_nonlinear(published):
    tables = [published.study.table(name) for name in ("runs", "alignment")]
    trained, untrained = published.draw_alignment_map(*tables, "logistic_map").axes
    [pair] = rows(published, "alignment", system="logistic_map", a="mlp", b="gru").itertuples()
    assert cells_by_name(trained).loc["MLP", "GRU"] == pair.score
    assert untrained.collections[0].get_array()[0, 3] == pair.untrained
    assert trained.collections[0].norm is untrained.collections[0].norm
    assert "nonlinear" in untrained.collections[0].colorbar.ax.get_ylabel()


def saved_names(lab):
    return sorted(path.stem for path in lab.out.glob("figures/*.png"))


def test_points_on_no_path_are_dots_and_missing_scores_get_no_panel(lab, saved_figures):
    shutil.copytree(FORMAT_1, lab.out)
    lab.run("07")
    assert len(saved_figures) == 8
    assert {line.get_linestyle() for line in saved_figures[0].axes[1].lines} == {"None"}
    assert [ax.get_title() for ax in saved_figures[7].axes] == ["Hopf, trained"]
    assert saved_names(lab)[-1] == "fig8_alignment_map"


def test_one_model_with_one_seed_draws_what_it_has_tables_for(lab, saved_figures, capsys):
    lab.train(systems="logistic_map", models="gru")
    lab.run("05")
    lab.run("07", tags=None)
    [refusal] = [line for line in capsys.readouterr().err.splitlines() if "is not drawn" in line]
    assert refusal.startswith("fig4_anchors") and "run notebook 06 first" in refusal
    assert len(saved_figures) == 7 and saved_names(lab)[-1] == "fig8_logistic_map"


@pytest.mark.parametrize("learnable", [True, False])
def test_a_recording_of_one_channel_is_drawn_whether_or_not_a_run_learns(
    lab, tmp_path, saved_figures, capsys, learnable
):
    series = np.sin(0.3 * np.arange(900)) if learnable else np.random.default_rng(0).normal(size=900)
    np.save(tmp_path / "series.npy", series[:, None])
    study = lab.train(systems=str(tmp_path / "series.npy"), models="mlp,esn" if learnable else "esn").study
    assert study.table("runs").diverged.all() != learnable
    for number in ("04", "05", "06", "07"):
        lab.run(number, tags=None)
    assert len(saved_figures) == 8
    assert ("No run learnt anything on series" in capsys.readouterr().out) != learnable


def test_the_widget_of_notebook_04_follows_the_study_of_the_setup_cell(lab, monkeypatch):
    lab.start_from(models="mlp,gru")
    kernel = lab.run("04", profile=None, tags=[*SETUP, "definition"])
    kernel.execute("explorer = pair_explorer()")
    controls, message, picture = kernel.explorer.children
    _, space_b, anchors = controls.children

    drawn = []
    stamp = plots.stamp
    monkeypatch.setattr(plots, "stamp", lambda figure, phrases: (drawn.append(figure), stamp(figure, phrases)))
    kernel.parameters |= {"profile": "smoke", "out": str(lab.out)}
    kernel.run(SETUP)
    with kernel.active():
        anchors.value = 3
    [figure] = drawn
    assert len(figure.axes[0].collections[0].get_offsets()) == lab.TINY["windows"]
    assert "your study" in figure.texts[-1].get_text()

    with kernel.active():
        space_b.value = "ESN, seed 0"  # which only the earlier study has
    assert "run the cell again" in message.value and not picture.value


def test_notebook_04_draws_an_unsaved_edit_of_the_method_unless_the_study_names_another(lab):
    lab.start_from(models="mlp,gru")
    show = "show_pair(usual_pair(), 5, study.settings.method)"
    edit = "define.method(similarity=lambda z, a: z.new_ones(len(z), len(a)))"  # under which all spaces are alike

    for method, follows_the_cell in [("default", True), ("cosine", False)]:
        kernel = lab.run("04", tags=[*SETUP, "definition"], method=method)
        kernel.execute(f"{edit}\n{show}")
        assert ("alignment 1.000" in plt.gcf().get_suptitle()) == follows_the_cell
