"""`relalign compare`: from files of latents to a table and a heatmap."""

import argparse
import io
import tempfile
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from relalign.atomic import write_atomic
from relalign.data.readers import Table, plain_name, read, read_labels, source_name, split_source
from relalign.data.readers.table import printable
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
    _check_out(out, [*args.files, *filter(None, [args.groups])])

    names, tables = _distinct_names(args.files), []
    for name, source in zip(names, args.files, strict=True):
        table = read(source)
        print(f"{name} = {table.summary}", flush=True)
        tables.append((printable(source), _stacked(table)))
    _check_rows(tables, has_groups=bool(args.groups))
    groups = _groups(tables, args.groups)

    spaces = {name: table.values for name, (_, table) in zip(names, tables, strict=True)}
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


def _stacked(table: Table) -> Table:
    """(n, T, k) as n T rows with a trial label each."""
    if table.values.ndim == 2:
        return table
    n, T, k = table.values.shape
    return replace(table, values=table.values.reshape(n * T, k), trial=np.arange(n).repeat(T))


def _check_rows(tables: list[tuple[str, Table]], has_groups: bool) -> None:
    """Row i must be the same sample in every file."""
    for (a, x), (b, y) in combinations(tables, 2):
        (N, k), (M, j) = x.values.shape, y.values.shape
        if N != M:
            suspect = a if k == M and (j != N or N < M) else b if j == N else None
            fix = f"{suspect} looks transposed, so give it" if suspect else "give each file"
            raise InputError(f"{a} has {N:,} rows and {b} has {M:,}; {fix} one row for each sample")
        if x.trial is not None and y.trial is not None and not has_groups:
            _check_same("trial", pd.factorize(x.trial)[0] != pd.factorize(y.trial)[0], a, b)
            if set(x.trial) == set(y.trial):  # the same labels in another order are other trials
                _check_same("trial", x.trial != y.trial, a, b)
        if x.time is not None and y.time is not None:
            step = np.median(np.diff(np.unique(x.time))) if np.ptp(x.time) else 0
            _check_same("time", np.abs(x.time - y.time) > 0.4 * step, a, b)
    for source, table in tables:
        if len(table.values) > 1 and (table.values.min(0) == table.values.max(0)).all():
            raise InputError(f"{source}: every row is the same, so this space is constant; leave it out")


def _check_same(column: str, differs: np.ndarray, a: str, b: str) -> None:
    if differs.any():
        raise InputError(
            f"{a} and {b} disagree on the {column} of row {differs.argmax() + 1}; "
            f"put the same samples in the same order, or remove a {column} column that does not apply"
        )


def _groups(tables: list[tuple[str, Table]], source: str | None) -> np.ndarray | None:
    if source:
        labels, summary = read_labels(source, len(tables[0][1].values))
        print(f"groups = {summary}")
        return labels
    for name, table in tables:
        if table.trial is not None:
            print(f"groups = the {len(set(table.trial))} trials of {name}")
            return table.trial
    return None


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
