"""The timings of notebooks 13 and 13b, in the README and docs/performance.md."""

import numpy as np
import pandas as pd

from quotes.published import notebook, table
from quotes.writing import markdown_table, require


def headline() -> str:
    fast = table("speed_grid").set_index("path").loc["fast"]
    require("L = 144" in fast.setup, "The full study's models")
    return f"""
        The default run is a preview, which takes 3 to 9 minutes on two cores and resumes after any interruption. The
        full study takes hours, although it trains [{fast.ratio:.1f} times as fast](docs/performance.md) as plain
        PyTorch.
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


def peers_table() -> str:
    peers = table("speed_peers")
    times = peers.pivot_table("ms", ["model", "width"], "trainer", sort=False)
    ours = notebook("13b").against_the_best_peer(peers)
    rows = []
    for (model, width), row in ours.iterrows():
        milliseconds = [f"{ms:.3g}" for ms in times.loc[model, width]]
        rows.append([model, width, *milliseconds, f"{row.ratio:.1f}", f"{row.percent_of_peak:.0f}%"])
    header = ["model", "width", *times.columns, "speed over the best peer", "share of the core"]

    require(ours.ratio.min() >= 1, "Our step is the fastest in every row")
    summary = f"""
        Our step is the fastest in every row, by a factor of {np.exp(np.log(ours.ratio).mean()):.1f} in the geometric
        mean. The last column counts the matrix products that the kernels really compute, against the best rate of one
        product in that core's cache ({ours.peak_gflops.iloc[0]:.0f} GFLOP/s).
    """
    return markdown_table(header, rows) + "\n\n" + summary


def compare_table() -> str:
    rows = []
    for timing in table("speed_compare").itertuples():
        size = f"{timing.spaces} of {timing.rows:,} x {timing.features:,}"
        plain = "" if pd.isna(timing.plain_seconds) else f"{timing.plain_seconds:.1f}"
        rows.append([size, plain, f"{timing.scores_seconds:.1f}", f"{timing.seconds:.1f}", f"{timing.peak_gb:.1f}"])
    return markdown_table(["spaces", "plain, seconds", "scores alone", "with intervals and p-values", "peak GB"], rows)
