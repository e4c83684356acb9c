"""The `relalign` command: its flags, and how it ends."""

import argparse
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from relalign.cli import compare_command
from relalign.errors import InputError

BAD_INPUT, TIME_LIMIT = 2, 75  # exit statuses; 75 is the convention for "try again"
RESUME = "progress is saved, and the same command resumes"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def make_parser() -> Parser:
    parser = Parser(prog="relalign", description="Compare latent spaces through relative embeddings.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run the study's notebooks and draw its figures", allow_abbrev=False)
    add = run.add_argument
    add("--profile", metavar="P", help="smoke, quick (the default) or paper")
    add("--out", type=Path, metavar="DIR", help="where to write (default: runs/PROFILE)")
    add("--only", metavar="05,07", help="run these notebooks alone")
    add("--all", action="store_true", help="also run the notebooks after 07")
    add(
        "-p",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set systems, models, seeds, ...",
    )
    add("--scheduler", metavar="ADDRESS", help="train on the workers of this Dask scheduler")
    add(
        "--time-limit",
        type=duration,
        metavar="T",
        help="stop cleanly after T: 90 (seconds), 45m, 2h or 1:30:00",
    )
    add("--publish", action="store_true", help="copy the results to figures/ and refresh the notebooks")
    add("--publish-from", type=Path, metavar="DIR", help="publish a finished run, without running it again")
    add("--redraw", action="store_true", help="draw the published figures from their tables, without training")
    compare_command.add_arguments(commands.add_parser("compare", help="score the alignment of saved latents"))
    return parser


def duration(text: str) -> float:
    if match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        return 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3])
    if match := re.fullmatch(r"(\d+\.?\d*)([smh]?)", text):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600}[match[2]]
    raise argparse.ArgumentTypeError(f"{text!r} is no duration; write 90, 45m, 2h or 1:30:00")


def run_study(args: argparse.Namespace) -> None:
    from relalign.cli import publish, runner
    from relalign.study.results import Results
    from relalign.study.settings import resolve

    changes = dict(args.p) | ({"scheduler": args.scheduler} if args.scheduler else {})
    everything = runner.select_notebooks(None, everything=True)
    if (args.redraw or args.publish_from) and (changes or args.profile or args.only or args.publish):
        raise InputError("--redraw and --publish-from use finished results; leave out the flags that set up a run")
    if args.redraw:
        results = runner.redraw(args.out or Path("runs", "published"))
    elif args.publish_from:
        results = Results(args.publish_from)
    else:
        if args.publish:
            profile = args.profile or "quick"
            publish.check_publishable(profile, vars(resolve(profile, changes)))
        results = runner.run(args.profile, args.out, runner.select_notebooks(args.only, args.all), changes)
    if args.publish or args.publish_from:
        publish.publish(results, everything)
    print(f"the results are in {results.root}")


def stop_when_told(time_limit: float | None) -> None:
    """End at once on Ctrl-C, SIGTERM or the time limit. Training sees the limit first, and saves."""
    import psutil

    from relalign.cli.execute import stop_children

    def stop(reason: str, status: int) -> None:
        with open(os.dup(2), "w") as terminal:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # papermill would report the kernel's death
            stop_children()
            print(f"\nrelalign: {reason}; {RESUME}", file=terminal)
        os._exit(status)

    def on_signal(number: int, _: Any) -> None:
        stop("interrupted", 128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    if time_limit is not None:
        end = psutil.Process().create_time() + time_limit
        os.environ["RELALIGN_DEADLINE"] = str(end - min(10, 0.1 * time_limit))
        timer = threading.Timer(end - time.time(), stop, ["time limit reached", TIME_LIMIT])
        timer.daemon = True
        timer.start()


def main() -> int:
    """Exit statuses: 0 done, 1 failed, 2 bad input, 75 time limit, 130 or 143 interrupted."""
    try:
        args = make_parser().parse_args()
        if args.command == "compare":
            compare_command.run(args)
            return 0
        return run_command(args)
    except InputError as error:
        return fail(str(error), BAD_INPUT)
    except OSError as error:
        return fail(f"{error}; free some space or choose another --out, then repeat the command", 1)


def run_command(args: argparse.Namespace) -> int:
    from nbclient.exceptions import DeadKernelError
    from papermill import PapermillExecutionError

    stop_when_told(args.time_limit)
    try:
        with ThreadPoolExecutor() as pool:  # in the main thread, papermill would take over the signals
            pool.submit(run_study, args).result()
    except DeadKernelError:
        return fail(f"the notebook's kernel died, perhaps for lack of memory; {RESUME}", 1)
    except PapermillExecutionError as error:
        if error.ename == "TimeLimit":
            return fail(f"time limit reached ({error.evalue}); {RESUME}", TIME_LIMIT)
        if error.ename in ("InputError", "OSError"):
            raise (InputError if error.ename == "InputError" else OSError)(error.evalue) from None
        print(re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback)), file=sys.stderr)  # without colours
        return fail(f"cell {error.exec_count} failed with {error.ename}: {error.evalue}", 1)
    return 0


def fail(message: str, status: int) -> int:
    print("relalign:", " ".join(message.splitlines()), file=sys.stderr)
    return status
