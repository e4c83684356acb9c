"""The timings of notebook 13, in the README and docs/performance.md."""

import pandas as pd

from quotes.published import table
from quotes.writing import markdown_table, require


def headline() -> str:
    fast = table("speed_grid").set_index("path").loc["fast"]
    require("L = 144" in fast.setup, "At L = 144")
    return f"""
        The default run is a preview, with L = 32 and two seeds. It takes about 10 minutes on two slow cores, and
        resumes after any interruption. At L = 144 the models train {fast.ratio:.1f} times as fast there as in plain
        PyTorch. The published `paper` profile took about five hours of a faster core
        ([performance](docs/performance.md)).
    """


def models_table() -> str:
    rows = []
    for timing in table("speed_models").itertuples():
        rows.append([timing.model, f"{timing.baseline_ms:.1f}", f"{timing.fast_ms:.1f}", f"{timing.ratio:.1f}"])
    return markdown_table(["model, on one core", "baseline, ms per step", "fast path, ms per step", "ratio"], rows)


def grid_table() -> str:
    rows = []
    for timing in table("speed_grid").itertuples():
        rows.append([timing.path, timing.runs, f"{timing.seconds:.0f}", f"{timing.ratio:.1f}", f"{timing.peak_gb:.1f}"])
    return markdown_table(["path", "runs", "seconds", "throughput over the baseline", "peak GB"], rows)


def shares_of_the_core() -> str:
    timings = table("speed_models").query("model != 'all'")
    peak_gflops = timings.peak_gflops.iloc[0]
    rows = []
    for family, models in timings.groupby(timings.model.str.split("_").str[-1], sort=False):
        ms_at_peak = models.mflop.sum() / peak_gflops
        baseline_share = ms_at_peak / models.baseline_ms.sum()
        fast_share = ms_at_peak / models.fast_ms.sum()
        rows.append([family, f"{baseline_share:.0%}", f"{fast_share:.0%}"])

    caption = (
        "A step's matrix products, as a share of the rate at which torch multiplies two 512 x 512 matrices on that "
        f"core ({peak_gflops:.0f} GFLOP/s):"
    )
    return caption + "\n\n" + markdown_table(["family", "baseline", "fast path"], rows)


def compare_table() -> str:
    rows = []
    for timing in table("speed_compare").itertuples():
        size = f"{timing.spaces} of {timing.rows:,} x {timing.features:,}"
        plain = "" if pd.isna(timing.plain_seconds) else f"{timing.plain_seconds:.1f}"
        rows.append([size, plain, f"{timing.scores_seconds:.1f}", f"{timing.seconds:.1f}", f"{timing.peak_gb:.1f}"])
    return markdown_table(["spaces", "plain, seconds", "scores alone", "with intervals and p-values", "peak GB"], rows)
