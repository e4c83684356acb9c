"""`relalign compare`: from files of latents to tables and heatmaps."""

import argparse
import io
import tempfile
from dataclasses import replace
from pathlib import Path

from matplotlib import rc_context

from relalign._runtime.atomic import write_atomic
from relalign.errors import InputError, check_count
from relalign.metrics import METRICS
from relalign.toolkit.comparison.compare import compare
from relalign.toolkit.comparison.options import check_metrics
from relalign.toolkit.comparison.result import Comparison
from relalign.toolkit.comparison.roster import Roster
from relalign.toolkit.readers import read_labels, split_source
from relalign.toolkit.readers.table import printable
from relalign.toolkit.sources import read_spaces, split_options

OUTPUTS = ("alignment.csv", "alignment.tex", "alignment.png", "alignment.pdf")


def run(args: argparse.Namespace) -> None:
    """Check the arguments, read the files, compare them, and print and save the result."""
    if len(args.files) < 2:
        raise InputError("one file has nothing to be compared with; give two or more, such as a.npy b.csv")
    Roster(dict(enumerate(args.files)))  # refuses too many, before any is read
    if args.plugins:
        _run_plugins(args.plugins.split(","))
    names = [name.strip() for name in args.metrics.split(",")]
    metrics = check_metrics([name if name in METRICS else name.lower() for name in names])
    check_count("--anchors", args.anchors, 2)
    check_count("--resamples", args.resamples, 0)
    check_count("--seed", args.seed, 0)

    out = Path(args.out).expanduser()
    sources = [split_options(file)[0] for file in args.files]
    if args.groups:
        sources.append(args.groups)
    _check_out(out, sources)

    spaces = {}
    for name, table in read_spaces(args.files):
        spaces[name] = table
        print(f"{name} = {table}", flush=True)
    groups = None
    if args.groups:
        groups, summary = read_labels(args.groups, len(table.values))
        print(f"groups = {summary}")

    result = compare(
        spaces,
        groups=groups,
        metrics=metrics,
        anchors=args.anchors,
        whiten=args.whiten,
        resamples=args.resamples,
        seed=args.seed,
    )
    other_notes = [note for note in result.notes if note not in result.readings]  # those were printed above
    print(f"\n{replace(result, readings=[], notes=other_notes)}\n")
    _save(result, out)
    print(f"Wrote {', '.join(OUTPUTS)} to {printable(str(out))}")


def _run_plugins(paths: list[str]) -> None:
    """Run the user's Python files, which call `ra.add_metric`."""
    from relalign._runtime.definition_cells import run_plugin  # it loads the whole study, so only when it is needed

    for number, path in enumerate(paths):
        run_plugin(str(Path(path.strip()).expanduser()), f"relalign_plugin_{number}")


def _check_out(out: Path, sources: list[str]) -> None:
    """Find out now, not after the computation, whether the results can be written. Leaves nothing behind."""
    try:
        nearest_existing = next(folder for folder in [out, *out.parents] if folder.exists() or folder.is_symlink())
        tempfile.TemporaryFile(dir=nearest_existing).close()
        inputs = {split_source(source)[0].resolve() for source in sources}
        taken = [name for name in OUTPUTS if (out / name).is_dir() or (out / name).resolve() in inputs]
    except OSError as error:
        raise InputError(f"--out {printable(str(out))}: {error.strerror}; name a writable folder") from None
    if taken:
        raise InputError(f"--out {printable(str(out))}: {taken[0]} is a folder or an input; choose another")


def _save(result: Comparison, out: Path) -> None:
    """Write each file of `OUTPUTS`, whole or not at all."""
    result.to_csv(out / "alignment.csv")
    write_atomic(out / "alignment.tex", result.to_latex().encode())
    figure = result.plot()
    for file_format in ("png", "pdf"):
        picture = io.BytesIO()
        with rc_context({"pdf.fonttype": 42}):  # journals refuse the default, Type 3
            figure.savefig(picture, format=file_format, dpi=150, bbox_inches="tight")
        write_atomic(out / f"alignment.{file_format}", picture.getvalue())
