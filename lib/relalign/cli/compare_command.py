"""`relalign compare`: from files of latents to a table and a heatmap."""

import argparse
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from relalign.atomic import write_atomic
from relalign.data.readers import plain_name, read_labels, source_name, split_source
from relalign.data.readers.table import printable
from relalign.data.sources import read_with, split_options
from relalign.errors import InputError, check_choice
from relalign.similarity.comparison import compare
from relalign.similarity.metrics import METRICS

OUTPUTS = ("alignment.csv", "alignment.png")


def run(args: argparse.Namespace) -> None:
    if len(args.files) < 2:
        raise InputError("one file has nothing to be compared with; give two or more, such as a.npy b.csv")
    metrics = [name.strip().lower() for name in args.metrics.split(",")]
    for metric in metrics:
        check_choice("metric", metric, METRICS)
    out = Path(args.out).expanduser()
    paths, options = zip(*map(split_options, args.files), strict=True)
    _check_out(out, [*paths, *filter(None, [args.groups])])

    names, spaces, groups = _distinct_names(list(paths)), {}, None
    for name, path, given in zip(names, paths, options, strict=True):
        spaces[name] = read_with(path, given)
        print(f"{name} = {spaces[name]}", flush=True)
    if args.groups:
        groups, summary = read_labels(args.groups, len(spaces[names[0]].values))
        print(f"groups = {summary}")

    result = compare(spaces, groups=groups, metrics=metrics, anchors=args.anchors, whiten=args.whiten)
    print(f"\n{result}\n")
    csv, png = (out / name for name in OUTPUTS)
    write_atomic(csv, result.table.to_csv(index=False).encode())
    write_atomic(png, _heatmaps(result.table, names))
    print(f"Wrote {printable(str(csv))} and {printable(str(png))}")


def _check_out(out: Path, sources: list[str]) -> None:
    """Find out now, not after the computation, whether the results can be written. Leaves nothing behind."""
    try:
        existing = next(folder for folder in [out, *out.parents] if folder.exists() or folder.is_symlink())
        tempfile.TemporaryFile(dir=existing).close()
        inputs = {split_source(source)[0].resolve() for source in sources}
        taken = [name for name in OUTPUTS if (out / name).is_dir() or (out / name).resolve() in inputs]
    except OSError as error:
        raise InputError(f"--out {printable(str(out))}: {error.strerror}; name a writable folder") from None
    if taken:
        raise InputError(f"--out {printable(str(out))}: {taken[0]} is a folder or an input; choose another")


def _distinct_names(sources: list[str]) -> list[str]:
    """Stems; where they clash, with the suffix, the folder or a number."""
    paths = [split_source(source)[0].absolute() for source in sources]
    stems = [source_name(source) for source in sources]
    names = []
    for i, stem in enumerate(stems):
        twins = [path for path, other in zip(paths, stems, strict=True) if other == stem]
        if len(twins) > 1 and len({path.suffix for path in twins}) == len(twins):
            stem += paths[i].suffix
        elif len({path.parent for path in twins}) > 1:
            stem = plain_name(f"{paths[i].parent.name}/{stem}")
        name, copy = stem, 1
        while name in names:
            name = f"{stem} ({(copy := copy + 1)})"
        names.append(name)
    return names


def _heatmaps(table: pd.DataFrame, names: list[str]) -> bytes:
    """A PNG with one matrix of scores for each metric, all on one colour scale."""
    from matplotlib import colormaps, rc_context
    from matplotlib.figure import Figure

    metrics, n = table["metric"].unique(), len(names)
    labels = [name if len(name) <= 30 else f"{name[:14]}…{name[-15:]}" for name in names]
    columns = min(3, len(metrics))
    rows = -(-len(metrics) // columns)
    side, margin = np.clip(0.55 * n, 2.2, 7), 0.075 * max(map(len, labels))
    lowest = min(0, table["score"].min())
    colours = colormaps["viridis"].with_extremes(bad="0.92")
    with rc_context({"text.parse_math": False, "text.usetex": False}):
        size = (columns * (side + margin) + 1.2, rows * (side + 0.7 * margin + 0.5))
        figure = Figure(figsize=size, layout="constrained")
        for panel, metric in enumerate(metrics, 1):
            axes, scores = figure.add_subplot(rows, columns, panel), np.full((n, n), np.nan)
            for a, b, score in table.loc[table["metric"] == metric, ["a", "b", "score"]].to_numpy():
                i, j = names.index(a), names.index(b)
                scores[i, j] = scores[j, i] = score
                ink = "black" if score > lowest + 0.6 * (1 - lowest) else "white"
                for x, y in [(i, j), (j, i)] if n <= 14 else []:
                    axes.text(x, y, f"{score:z.2f}", ha="center", va="center", color=ink, fontsize=9)
            image = axes.imshow(scores, cmap=colours, vmin=lowest, vmax=1)
            axes.set_xticks(range(n), labels, rotation=45, ha="right", rotation_mode="anchor")
            axes.set_yticks(range(n), labels)
            axes.set_title(metric)
        figure.colorbar(image, ax=figure.axes, label="score", shrink=0.8, aspect=30)
        figure.savefig(png := io.BytesIO(), format="png", dpi=150)
    return png.getvalue()
