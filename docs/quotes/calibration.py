"""How often `compare` is right where the truth is known, in docs/statistics.md."""

from quotes.published import table
from quotes.writing import markdown_table


def worst_rates() -> str:
    plain = table("calibration")
    independent = plain[plain.spaces == "independent"]
    copies = plain[plain.spaces == "copy"]
    nulls = table("calibration_nulls")
    walks = nulls.query("scenario == '12 random walks' and metric in ['cka', 'procrustes']")
    equal_models = table("calibration_closer").query("equal")
    rows = [
        ["independent spaces with p < 0.05", f"{independent.significant.max():.1%}", "at most 8%"],
        ["copies with p < 0.05", f"{copies.significant.min():.1%}", "at least 95%"],
        ["95% intervals that cover", f"{plain.covered.min():.1%}", "at least 88%"],
        ["strained nulls with p ≤ 0.05 and no mark", f"{nulls.unmarked.max():.1%}", "at most 8%"],
        ["`cka` and `procrustes` reach 0 for 12 random walks", f"{walks.reaches_zero.min():.1%}", "at least 88%"],
        ["`closer` with p < 0.05", f"{equal_models.significant.max():.1%}", "at most 8%"],
        ["intervals of `closer` that cover", f"{equal_models.covered.min():.1%}", "at least 88%"],
    ]
    return markdown_table(["worst of all metrics and scenarios", "measured", "required"], rows)
