"""`relalign compare`: from files of latents to tables and heatmaps."""

import argparse
import io
import tempfile
from pathlib import Path

from matplotlib import rc_context

from relalign._runtime.atomic import write_atomic
from relalign.errors import InputError, check_count
from relalign.toolkit.readers import read_labels, split_source
from relalign.toolkit.readers.table import printable
from relalign.toolkit.similarity.comparison import compare
from relalign.toolkit.similarity.metrics import check_metrics
from relalign.toolkit.similarity.roster import Roster
from relalign.toolkit.sources import read_spaces, split_options

OUTPUTS = ("alignment.csv", "alignment.tex", "alignment.png", "alignment.pdf")


def run(args: argparse.Namespace) -> None:
    if len(args.files) < 2:
        raise InputError("one file has nothing to be compared with; give two or more, such as a.npy b.csv")
    Roster(dict(enumerate(args.files)))  # refuses too many
    metrics = check_metrics([name.strip().lower() for name in args.metrics.split(",")])
    options = {name: getattr(args, name) for name in ("anchors", "resamples", "seed")}
    for name, value in options.items():
        check_count(f"--{name}", value, 2 * (name == "anchors"))
    out = Path(args.out).expanduser()
    _check_out(out, [*(split_options(file)[0] for file in args.files), *filter(None, [args.groups])])

    spaces, groups = {}, None
    for name, table in read_spaces(args.files):
        spaces[name] = table
        print(f"{name} = {table}", flush=True)
    if args.groups:
        groups, summary = read_labels(args.groups, len(table.values))
        print(f"groups = {summary}")

    result = compare(spaces, groups=groups, metrics=metrics, whiten=args.whiten, **options)
    print(f"\n{result}\n")
    csv, tex, *pictures = (out / name for name in OUTPUTS)
    result.to_csv(csv)
    write_atomic(tex, result.to_latex().encode())
    figure = result.plot()
    for path in pictures:
        with rc_context({"pdf.fonttype": 42}):  # journals refuse the default, Type 3
            figure.savefig(picture := io.BytesIO(), format=path.suffix[1:], dpi=150, bbox_inches="tight")
        write_atomic(path, picture.getvalue())
    print(f"Wrote {', '.join(OUTPUTS)} to {printable(str(out))}")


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
