"""The README and the docs quote the published tables. A failure prints the text that the page should hold."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from relalign.models import family
from relalign.relative import PAPER_METHOD

ROOT = Path(__file__).parents[1]
DATA = ROOT / "figures" / "data"
AUTHORS_RATE = 0.001  # the median of their tuned learning rates: see docs/protocol.md


def table(name):
    return pd.read_csv(DATA / f"{name}.csv")


def lines(rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def counts(rows):
    """Such as "1 / 0 / 2", for holds, does not hold and undecided; empty without rows."""
    if rows.empty:
        return ""
    return " / ".join(str((rows.verdict == verdict).sum()) for verdict in ("holds", "does not hold", "undecided"))


def verdicts():
    claims = table("claims").query("scope != 'ours'").groupby("statement", sort=False)
    return lines(
        [text, counts(rows[rows.scope == "paper"]), counts(rows[rows.scope == "beyond"])] for text, rows in claims
    )


def our_questions():
    questions = table("claims").query("scope == 'ours'").groupby("statement", sort=False)
    assert len(questions) == 4
    return lines([text, counts(rows)] for text, rows in questions)


def folds():
    t = table("folds")
    means = t[t.model == "mlp"].groupby("fold").alignment.mean()
    assert t.forecast_change.max() < 1e-10
    return f"from {means['none']:.2f} to {means.away:.2f} or to {means.toward:.2f}"


def projections():
    means = table("score_controls").groupby("spaces").between.mean()
    return (
        f"untrained models align at {means.untrained:.2f} with each other, and random projections of the window at "
        f"{means['random projections']:.2f}. Trained models also average {means.trained:.2f}"
    )


def cancelling():
    pairs = table("alignment").query("system == 'lorenz' and a != b")
    means = pairs.groupby([pairs.a.map(family), pairs.b.map(family)])[["untrained", "score"]].mean()
    rising, falling = means.loc["mlp", "gru"], means.loc["transformer", "transformer"]
    return (
        f"MLPs with RNNs rise from {rising.untrained:.2f} to {rising.score:.2f}, while transformers with each other "
        f"fall from {falling.untrained:.2f} to {falling.score:.2f}"
    )


def turned():
    claims = table("differences").query("scope != 'ours' and condition != 'no early stopping'")
    by_condition = claims.pivot(index="claim", columns="condition", values="verdict")
    moved = by_condition.ne(by_condition["the study"], axis=0)
    decided = by_condition != "undecided"
    is_reversed = (moved & decided).any(axis=1) & decided["the study"]
    only_crossed = moved.any(axis=1) & ~is_reversed
    return (
        f"reverses {is_reversed.sum()} of {len(by_condition)} verdicts on Lorenz. Another {only_crossed.sum()} only "
        "cross into or out of undecided"
    )


def reservoir():
    rows = table("protocol").query("experiment == 'esn'")
    means = rows.groupby(["system", "condition"]).alignment_families.mean().unstack()
    named_by_the_paper = table("claims").query("claim == 'esn_aligns_less' and scope == 'paper'").system
    fall = means["last state"] - means["time average"]
    assert set(fall.nlargest(len(named_by_the_paper)).index) == set(named_by_the_paper)
    return "with the other families from {:.2f} to {:.2f}".format(*means.loc["lorenz", ["last state", "time average"]])


def totals():
    claims = table("claims").query("scope == 'paper'")
    holds, fails, undecided = counts(claims).split(" / ")
    on_the_method = claims[claims.claim.isin(["relative_better", "anchors_settle", "disjoint_zero"])]
    return (
        f"**{holds} verdicts hold, {fails} do not, and {undecided} are undecided**. The three claims on the method "
        f"supply {(on_the_method.verdict == 'holds').sum()} of those that hold"
    )


def central_result():
    [row] = table("claims").query("claim == 'error_across' and system == 'lorenz'").itertuples()
    assert row.verdict == "holds"
    return f"its error is {row.estimate:.2f} [{row.low:.2f}, {row.high:.2f}]"


def networks(name):
    """The gradient-trained runs of a table, with the `change` in alignment with the true system through training."""
    runs = table(name).query("model != 'esn' and not diverged")
    return runs.assign(change=runs.alignment_true - runs.alignment_untrained)


def median_rate():
    median = networks("runs").lr.median()
    return f"a median learning rate of {median:g}, about {median / AUTHORS_RATE:.0f} times that of"


def rate_in_the_final_runs():
    runs = networks("runs")
    low, high = runs.change[runs.lr < 0.01].mean(), runs.change[runs.lr >= 0.01].mean()
    return f"by {low:z.2f} at rates below 0.01, and by {high:z.2f} at the others"


def rate_in_the_sweep():
    sweep = networks("sweep")
    change = sweep.groupby("lr").change.mean()
    cells = sweep.groupby(["system", "model"])
    falls = [cell.lr.corr(cell.alignment_true, method="spearman") < 0 for _, cell in cells]
    return (
        f"that change is {change[AUTHORS_RATE]:z.2f} at the authors' rate, and {change.iloc[-1]:z.2f} at "
        f"{change.index[-1]:g}. A higher rate goes with lower alignment in {sum(falls)} of {len(falls)} pairs"
    )


def our_settings():
    runs, reservoirs = networks("runs"), table("runs").query("model == 'esn'")
    layers = json.loads((DATA / "provenance.json").read_bytes())["parameters"]["layers"]
    return (
        f"median {runs.lr.median():g} ({runs.lr.min():g} to {runs.lr.max():g}) | "
        f"| latent size; width | 64 to 512; 64 to 1,024 | {runs.k.min()} to {runs.k.max()}; "
        f"{runs.width.min():g} to {runs.width.max():g} | "
        f"| layers of GRUs and transformers | 2 to 4 | {layers} | "
        "| units of the reservoir | 2,500 to 3,000; 32 on the skew product and the wake | "
        f"{reservoirs.k.min()} to {reservoirs.k.max()} |"
    )


def our_alignments():
    runs = networks("runs").query("system != 'double_pendulum_chaotic'")
    cells = runs.groupby(["system", "model"]).change.mean()
    final = runs.groupby(["system", runs.model.map(family)]).alignment_true.mean()
    on_lorenz = ", ".join(f"{final['lorenz', name]:.2f}" for name in ("mlp", "gru", "transformer"))
    return (
        f"| 44 of 70 | {(cells <= 0).sum()} of {len(cells)} | "
        f"| final alignment on Lorenz: MLPs, RNNs, transformers | 0.73, 0.84, 0.62 | {on_lorenz} | "
        f"| final alignment of the MLPs on Hopf | 0.95 | {final['hopf', 'mlp']:.2f} |"
    )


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
    runs = networks("runs")
    return (
        f"Of {len(runs)} gradient-trained runs, {(runs.change <= 0).sum()} end no better aligned with the true system "
        f"than they began; {(runs.alignment_untrained > 0.9).sum()} of the {len(runs)} start above 0.9"
    )


def linear_maps():
    runs, limit = networks("runs"), 4e-5
    solved, worse = runs.linear_mse < limit, runs.test_mse > runs.linear_mse
    return (
        f"nearly solves {runs.system[solved].nunique()} of the study's systems, with an error below {limit:g}. They "
        f"account for {(worse & solved).sum()} of the {worse.sum()} runs that forecast worse than such a map, and "
        f"Lorenz for {worse[runs.system == 'lorenz'].sum()}."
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
    return f"{table('speed_grid').ratio.iloc[-1]:.1f} times as fast"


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


def survey_setting():
    runs = surveyed()
    return f"with {runs.seed.nunique()} seeds, {runs.max_steps.iloc[0]:,} steps"


def converged():
    flows = surveyed().groupby("system").mean(numeric_only=True)
    means = flows.mean()
    rose = flows.alignment_models > flows.alignment_models_untrained

    slow_flows = table("rates").query("divisor == 30").groupby("system").mean(numeric_only=True)
    rose_slowly = slow_flows.alignment_models > slow_flows.alignment_models_untrained
    by_rate = table("rates").groupby("divisor").mean(numeric_only=True)
    on_those_flows = flows.loc[slow_flows.index].mean()
    assert (by_rate.knn_models > by_rate.knn_models_untrained).all()
    assert (by_rate.alignment_models < on_those_flows.alignment_models_random).all()
    assert (by_rate.knn_models < on_those_flows.knn_models_random).all()
    return (
        f"from {means.alignment_models_untrained:.2f} to {means.alignment_models:.2f}, and raises it on {rose.sum()} "
        f"of {len(rose)} flows. At a thirtieth of those rates it raises it on {rose_slowly.sum()} of "
        f"{len(rose_slowly)}. Their share of mutual nearest neighbours rises at every rate, and from "
        f"{means.knn_models_untrained:.2f} to {means.knn_models:.2f} at the tuned ones. At no rate does either score "
        f"reach that of random projections, {means.alignment_models_random:.2f} and {means.knn_models_random:.2f}."
    )


def slower():
    runs = table("rates")
    assert not runs.diverged.any() and runs.seed.nunique() == 1
    assert runs.lr[runs.divisor == 30].median() == pytest.approx(AUTHORS_RATE, rel=0.5)
    gain = (runs.alignment_models - runs.alignment_models_untrained).groupby(runs.divisor).mean()
    log_error = np.log(runs.test_mse).groupby(runs.divisor).mean()
    factor = np.exp(log_error - log_error[1])
    return (
        f"on {runs.system.nunique()} flows, training changes alignment between models by {gain[1]:z.2f} at the tuned "
        f"rates, by {gain[3]:z.2f} at a third of them, and by {gain[30]:+.2f} at a thirtieth, which is about the "
        f"authors' rate | one seed; the test error is {factor[3]:.2f} times as large at a third, but "
        f"{factor[30]:.1f} times at a thirtieth"
    )


def pushed():
    runs = table("intervention")
    assert not runs.diverged.any()
    alignment = runs.groupby("loss").plain.mean()
    moved = alignment - alignment.mse
    log_error = np.log(runs.test_mse).groupby(runs.loss).mean()
    factor = np.exp(log_error - log_error.mse)
    return (
        f"On {runs.system.nunique()} flows, a loss that raises alignment with the state by {moved.raise_plain:.2f} "
        f"gives {factor.raise_plain:.1f} times the error, and one that lowers it by {-moved.lower_plain:.2f} gives "
        f"{factor.lower_plain:.1f} times. A loss that raises or lowers the whitened score gives "
        f"{factor.raise_whitened:.1f} and {factor.lower_whitened:.1f} times, and one with a shuffled target "
        f"{max(factor.shuffled_plain, factor.shuffled_whitened):.1f} times"
    )


def lost_reservoirs():
    reservoirs, runs = table("survey").query("model == 'esn'"), surveyed()
    lost = reservoirs.groupby("system").diverged.all()
    error = runs.groupby(runs.system.map(lost)).test_mse.median()
    return (
        f"{reservoirs.diverged.sum()} of its {len(reservoirs)} runs diverged and are left out, so it is missing on "
        f"{lost.sum()} flows. These are the harder ones, where the networks' median error is {error[True]:.3f} "
        f"against {error[False]:.3f}"
    )


def kept_reservoirs():
    kept = table("survey").query("model == 'esn' and not diverged")
    return f"a run that did not diverge on {kept.system.nunique()} flows"


def reservoir_alignment():
    reservoirs = table("survey").query("model == 'esn'")
    return f"is {reservoirs.alignment_untrained.mean():.2f} over all {reservoirs.system.nunique()} flows"


def survey_rates():
    return f"Its learning rates are {surveyed().lr.min():g} to {surveyed().lr.max():g}"


def radii():
    flows = table("survey").query("model == 'esn'").groupby("radius").system.nunique()
    return f"it is 0.7 on the {flows[0.7]} flows of blocks 1 to 5, and 0.5 on the other {flows[0.5]}"


def dropped():
    return f"the {table('survey_flows').dropped.count()} flows that were dropped"


QUOTES = {
    "README.md": [
        verdicts,
        our_questions,
        totals,
        central_result,
        cancelling,
        median_rate,
        rate_in_the_final_runs,
        rate_in_the_sweep,
        linear_maps,
        survey_setting,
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
    "docs/survey.md": [radii, dropped, survey_rates, kept_reservoirs, reservoir_alignment],
    "docs/protocol.md": [our_settings, our_alignments],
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


@pytest.fixture(scope="module")
def survey_quotes(notebook):
    """The README's statistics of the survey that its notebooks compute from the tables."""
    survey, runs = notebook("14"), table("survey")
    trends = survey.trends(survey.by_flow(runs)).loc["the study's score"]
    quotes = [f"{row.estimate:.2f} [{row.low:.2f}, {row.high:.2f}] with {cause}" for cause, row in trends.iterrows()]
    quotes += [f"{row.plain:.2f} with {cause} (" for cause, row in trends.iterrows()]

    predicted = notebook("14b").predictions(table("dynamics").dropna(subset="model"))
    for predictor, verdict in {"alignment with the state": "does not hold", "low error": "holds"}.items():
        rows = predicted.xs(predictor, level=1)
        assert set(rows.verdict) == {verdict}
        quotes.append("{:.2f}, {:.2f} and {:.2f}".format(*rows.estimate))

    claims = notebook("08").CLAIMS
    carried = survey.carried_over(claims, runs, table("survey_pairs"), PAPER_METHOD)
    theirs, ours = carried[carried.of_the_paper], carried[~carried.of_the_paper]
    held = theirs[theirs.verdict == "holds"]
    before = [claims[name].parts[0].decide(value, value) for name, value in held.untrained.items()]
    quotes.append(
        f"Of the paper's {len(theirs)} claims about models, {len(held)} carry over**, and untrained models already "
        f"meet the rules of {before.count('holds')} of these. Of our {len(ours)} stricter questions about models, "
        f"{(ours.verdict == 'holds').sum()} hold."
    )
    return quotes


def test_the_readme_quotes_the_surveys_correlations_and_claims(survey_quotes):
    text = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    assert [quote for quote in survey_quotes if quote not in text] == []


def test_the_readmes_results_hold_no_number_that_is_not_checked(survey_quotes):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    results = readme[readme.index("## Three findings") : readme.index("## Speed")]
    results = re.sub(r"(?m)^\d\. ", "", results)  # the numbers of the list
    unchecked = " ".join(results.split())
    for quote in [*survey_quotes, *(quote() for quote in QUOTES["README.md"])]:
        unchecked = unchecked.replace(" ".join(quote.split()), "")
    assert re.findall(r".{0,30}\d.{0,30}", unchecked) == []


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
