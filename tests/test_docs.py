"""The README and the docs quote the published tables. A failure prints the text that the page should hold."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

ROOT = Path(__file__).parents[1]
DATA = ROOT / "figures" / "data"


def table(name):
    return pd.read_csv(DATA / f"{name}.csv")


def lines(rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def verdicts():
    def counts(own):
        found = own.verdict.value_counts().reindex(["holds", "does not hold", "undecided"], fill_value=0)
        return " / ".join(map(str, found)) if len(own) else ""

    claims = table("claims").groupby("statement", sort=False)
    return lines([text, *(counts(own[own.scope == scope]) for scope in ("paper", "beyond"))] for text, own in claims)


def folds():
    t = table("folds")
    means = t[t.model == "mlp"].groupby("fold").alignment.mean()
    assert t.forecast_change.max() < 1e-10
    return f"from {means['none']:.2f} to {means.away:.2f} or to {means.toward:.2f}"


def projections():
    means = table("score_controls").groupby("spaces").between.mean()
    return (
        f"trained models align at {means.trained:.2f} with each other, untrained ones at {means.untrained:.2f}, and "
        f"random projections of the window at {means['random projections']:.2f}"
    )


def turned():
    t = table("differences").pivot(index="claim", columns="condition", values="verdict")
    t = t.drop(columns="no early stopping")
    moved, decided = t.ne(t["the study"], axis=0), t != "undecided"
    reversed_ = (moved & decided).any(axis=1) & decided["the study"]
    return f"changes {moved.any(axis=1).sum()} of {len(t)} verdicts on Lorenz, and reverses {reversed_.sum()}"


def reservoir():
    t = table("protocol").query("experiment == 'esn' and system == 'lorenz'").groupby("condition").alignment_families
    return "with the other families from {:.2f} to {:.2f}".format(*t.mean()[["last state", "time average"]])


def totals():
    found = table("claims").query("scope == 'paper'").verdict.value_counts()
    return "{} verdicts hold, {} do not, and {} are undecided".format(*found[["holds", "does not hold", "undecided"]])


def cut_short():
    runs, best = table("runs").query("model != 'esn'"), table("sweep").groupby(["system", "model"]).val_mse.min()
    ratio = (runs.groupby(["system", "model"]).val_mse.median() / best).dropna()
    return f"{(ratio > 10).sum()} of the {len(ratio)} gradient-trained cells end at over ten times"


def stopped():
    runs = table("runs").query("model != 'esn'")
    return f"Early stopping ended {(runs.epochs < 64).sum()} of the {len(runs)} runs"


def edges():
    runs = table("runs").drop_duplicates(["system", "model"]).set_index(["system", "model"])
    tried = table("sweep").groupby(["system", "model"])
    rate, k = ((runs[name] - tried[name].max()).dropna().abs() < 1e-9 for name in ("lr", "k"))
    ridge = (runs.ridge / tried.ridge.min()).dropna() < 1.01
    counts = [f"{chosen.sum()} of {len(chosen)}" for chosen in (rate, k, ridge)]
    return (
        "The highest learning rate is chosen in {} cells, the largest latent in {}, and the lowest ridge in {}".format(
            *counts
        )
    )


def repeated():
    both = table("noise").query("noise == 0").merge(table("runs"), on=["system", "model", "seed"])
    ratio, gap = both.test_mse_x / both.test_mse_y, (both.alignment_true_x - both.alignment_true_y).abs()
    factor = np.maximum(ratio, 1 / ratio)
    return (
        f"repeat {len(both)} of the study's in this way: their test errors differ by a factor of {factor.median():.2f} "
        f"in the median and {factor.max():.2f} at most, and their alignments with the true system by "
        f"{gap.median():.3f} and {gap.max():.3f}."
    )


def logged():
    best = table("runs").query("model != 'esn'").groupby(["system", "model"]).val_mse.median().groupby("system").min()
    theirs = {"lorenz": 3.2e-3, "cylinder_wake": 2.2e-3, "limit_cycle": 9.3e-5, "hopf": 2.7e-5, "logistic_map": 1.1e-4}
    assert all(best[system] < error for system, error in theirs.items())
    return ", ".join(f"`{system}` {best[system]:.1e} against {error:.1e}" for system, error in theirs.items())


def published_run():
    runs = table("runs")
    counts = f"{runs.system.nunique()} systems x {runs.model.nunique()} models x {runs.seed.nunique()} seeds"
    return f"{counts} at L = {runs.L[0]}, with {runs.max_steps[0]:,} batches of {runs.batch[0]}"


def controls():
    runs = table("runs").query("model != 'esn'")
    fell, linear = runs.alignment_true <= runs.alignment_untrained, runs.test_mse > runs.linear_mse
    return (
        f"Of {len(runs)} gradient-trained runs, {fell.sum()} end no better aligned with the true system than they "
        f"began, and {linear.sum()} forecast worse than a linear map of the window"
    )


def errors():
    runs, rows = table("runs"), []
    for system, own in runs.groupby("system", sort=False):
        median = own.groupby("model").test_mse.median()
        best = [f"{m.min():.1e} (`{m.idxmin()}`)" for m in (median, median.drop("esn"))]
        worst = f"{median.max() / own.persistence_mse.iloc[0]:.2%} (`{median.idxmax()}`)"
        rows.append([f"`{system}`", *best, worst, own.diverged.sum()])
    return lines(rows)


def headline_speed():
    return f"{table('speed_grid').ratio.iloc[-1]:.1f} times"


def speed_of_models():
    rows = table("speed_models").itertuples()
    return lines([r.model, f"{r.baseline_ms:.1f}", f"{r.fast_ms:.1f}", f"{r.ratio:.1f}"] for r in rows)


def speed_of_the_grid():
    rows = table("speed_grid").itertuples()
    return lines([r.path, r.runs, f"{r.seconds:.0f}", f"{r.ratio:.1f}", f"{r.peak_gb:.1f}"] for r in rows)


def shares_of_the_core():
    t = table("speed_models").query("model != 'all'")
    sums = t.groupby(t.model.str.split("_").str[-1], sort=False)[["mflop", "baseline_ms", "fast_ms"]].sum()
    shares = sums[["baseline_ms", "fast_ms"]].rdiv(sums.mflop, axis=0) / t.peak_gflops.iloc[0]
    return lines([name, *(f"{share:.0%}" for share in row)] for name, row in shares.iterrows())


def speed_of_compare():
    def cells(r):
        numbers = (r.plain_seconds, r.scores_seconds, r.seconds, r.peak_gb)
        return [f"{r.spaces} of {r.rows:,} x {r.features:,}", *(f"{x:.1f}".replace("nan", "") for x in numbers)]

    return lines(map(cells, table("speed_compare").itertuples()))


def calibration():
    t = table("calibration")
    false, true = (t.significant[t.spaces == kind] for kind in ("independent", "copy"))
    nulls, equal = table("calibration_nulls"), table("calibration_closer").query("equal")
    walks = nulls.query("scenario == '12 random walks' and metric in ['cka', 'procrustes']")
    rows = [
        ["independent spaces with p < 0.05", f"{false.max():.1%}", "at most 8%"],
        ["copies with p < 0.05", f"{true.min():.1%}", "at least 95%"],
        ["95% intervals that cover", f"{t.covered.min():.1%}", "at least 88%"],
        ["strained nulls with p ≤ 0.05 and no mark", f"{nulls.unmarked.max():.1%}", "at most 8%"],
        ["`cka` and `procrustes` reach 0 for 12 random walks", f"{walks.reaches_zero.min():.1%}", "at least 88%"],
        ["`closer` with p < 0.05", f"{equal.significant.max():.1%}", "at most 8%"],
        ["intervals of `closer` that cover", f"{equal.covered.min():.1%}", "at least 88%"],
    ]
    return lines(rows)


def surveyed():
    return table("survey").query("model != 'esn' and not diverged")


def survey_size():
    runs = surveyed()
    beaten = np.log(runs.linear_mse / runs.test_mse).groupby(runs.system).mean() > 0
    return f"on {len(beaten)} flows of the dysts catalogue. The networks beat a linear map on {beaten.sum()} of them"


def converged():
    flows = surveyed().groupby("system").mean(numeric_only=True)
    m, rose = flows.mean(), flows.alignment_models > flows.alignment_models_untrained
    return (
        f"from {m.alignment_models_untrained:.2f} to {m.alignment_models:.2f}, and raises it on {rose.sum()} of "
        f"{len(rose)} flows. Their share of mutual neighbours rises, from {m.knn_models_untrained:.2f} to "
        f"{m.knn_models:.2f}. Both stay below those of random projections, {m.alignment_models_random:.2f} and "
        f"{m.knn_models_random:.2f}."
    )


def slower():
    t = table("rates").assign(error=lambda t: np.log(t.test_mse))
    m = t.groupby("divisor").mean(numeric_only=True)
    gain, factor = m.alignment_models - m.alignment_models_untrained, np.exp(m.error - m.error[1])
    assert not t.diverged.any() and (m.knn_models > m.knn_models_untrained).all()
    return (
        f"On {t.system.nunique()} flows, the gain in the paper's score is {gain[1]:+.2f} at the tuned rates, "
        f"{gain[3]:+.2f} at a third of them, with {factor[3]:.2f} times the error, and {gain[10]:+.2f} at a tenth, "
        f"with {factor[10]:.1f} times the error"
    )


def pushed():
    t = table("intervention").assign(error=lambda t: np.log(t.test_mse))
    m = t.groupby("loss")[["plain", "error"]].mean()
    moved, factor = m.plain - m.plain.mse, np.exp(m.error - m.error.mse)
    assert not t.diverged.any()
    return (
        f"On {t.system.nunique()} flows, a loss that raises alignment with the state by {moved.raise_plain:.2f} gives "
        f"{factor.raise_plain:.1f} times the error, and one that lowers it by {-moved.lower_plain:.2f} gives "
        f"{factor.lower_plain:.1f} times. Pushing the whitened score costs accuracy both ways "
        f"({factor.raise_whitened:.1f} and {factor.lower_whitened:.1f} times)"
    )


def lost_reservoirs():
    diverged = table("survey").query("model == 'esn'").diverged
    return f"{diverged.sum()} of its {len(diverged)} runs diverged"


def radii():
    flows = table("survey").query("model == 'esn'").groupby("radius").system.nunique()
    return f"it is 0.7 on the {flows[0.7]} flows of blocks 1 to 5, and 0.5 on the other {flows[0.5]}"


def dropped():
    return f"the {table('survey_flows').dropped.count()} flows that were dropped"


QUOTES = {
    "README.md": [
        verdicts,
        totals,
        folds,
        projections,
        turned,
        reservoir,
        published_run,
        controls,
        cut_short,
        headline_speed,
        survey_size,
        converged,
        slower,
        pushed,
        lost_reservoirs,
    ],
    "docs/survey.md": [radii, dropped],
    "docs/performance.md": [
        errors,
        logged,
        edges,
        stopped,
        repeated,
        cut_short,
        speed_of_models,
        speed_of_the_grid,
        shares_of_the_core,
        speed_of_compare,
    ],
    "docs/statistics.md": [calibration],
}


@pytest.mark.parametrize(("page", "quote"), [(page, quote) for page in QUOTES for quote in QUOTES[page]])
def test_a_page_quotes_the_published_tables(page, quote):
    text = (ROOT / page).read_text(encoding="utf-8")
    assert " ".join(quote().split()) in " ".join(text.split()), f"{page} should say:\n{quote()}"


def test_the_readme_quotes_the_surveys_correlations_and_claims(notebook):
    text, survey = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split()), notebook("14")
    trends = survey.trends(survey.by_flow(table("survey"))).loc["the study's score"]
    for cause, row in trends.iterrows():
        assert f"{row.estimate:.2f} [{row.low:.2f}, {row.high:.2f}] with {cause}" in text
    predicted = notebook("14b").predictions(table("dynamics").dropna(subset="model"))
    for predictor, verdict in {"alignment with the state": "does not hold", "low error": "holds"}.items():
        rows = predicted.xs(predictor, level=1)
        assert "{:.2f}, {:.2f} and {:.2f}".format(*rows.estimate) in text and set(rows.verdict) == {verdict}
    claims, held = map(int, re.search(r"paper's (\d+) claims about families, (\d+) carry", text).groups())
    printed = (ROOT / "notebooks" / "14_survey.ipynb").read_text(encoding="utf-8").replace('\\"', "")
    assert f"{claims - held} does not hold, {held} holds" in printed


def test_the_readme_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    z = np.random.default_rng(0).normal(size=(200, 4))
    for name, array in {"a": z, "b": np.tanh(np.c_[z, z]), "trials": np.arange(200) // 10}.items():
        np.save(f"{name}.npy", array)
    names = {}
    exec((ROOT / "README.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0], names)
    assert (names["result"].table.p_value < 0.05).all()


def test_the_example_of_one_model_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec((ROOT / "docs" / "your-work.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0], names)
    assert names["future"].shape == (5, 200, 3) and names["latents"].shape == (5, 32)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\(([^)#:]+)[#)]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
