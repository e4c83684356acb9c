"""The `relalign` command: what each flag starts, and how it ends."""

import argparse
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor, wait
from importlib import import_module
from typing import Any

from relalign._runtime import notebooks
from relalign._runtime.cli.flags import check_run, parse
from relalign.errors import InputError, ResourceError, enough_memory

BAD_INPUT, TIME_LIMIT = 2, 75  # exit statuses; 75 is the convention for "try again"
RESUME = "progress is saved, and the same command resumes"
STOPPING = threading.RLock()  # held from a stop until the exit, so that the kernels it kills are no failure


def run_study(args: argparse.Namespace) -> None:
    from relalign._runtime.cli import runner
    from relalign._runtime.results.folder import Folder

    if args.refresh or args.publish or args.publish_from:
        from relalign._runtime.cli import publish  # it loads torch, which a plain run does without

    if args.refresh:
        publish.refresh([notebook.path for notebook in args.notebooks])
        return
    if args.redraw:
        folder = runner.redraw(args.out)
    elif args.publish_from:
        folder = Folder(args.publish_from)
    else:
        check = publish.check_publishable if args.publish else None
        folder = runner.run(args.profile, args.out, args.notebooks, args.changes, args.only is not None, check)

    if args.publish or args.publish_from:
        publish.publish(folder)
        print("executing the committed notebooks ...", flush=True)
        publish.refresh([notebook.path for notebook in notebooks.find().values()])
    print(f"the results are in {folder.root}")


def stop_when_told(time_limit: float | None) -> None:
    """End at once on Ctrl-C, SIGTERM or the time limit. Training sees the limit first, and saves."""
    import psutil

    from relalign._runtime.cli.execute import stop_children

    def stop(reason: str, status: int) -> None:
        STOPPING.acquire()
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
        args = parse()
        if args.command == "run" and args.lab:
            import_module("relalign._runtime.cli.lab").start(args.lab_flags)
            return 0
        if args.command == "run":
            check_run(args)
            return run_command(args)
        with enough_memory("give fewer rows or features, or use a larger machine"):
            import_module(f"relalign._runtime.cli.{args.command}_command").run(args)
        return 0
    except InputError as error:
        return fail(str(error), BAD_INPUT)
    except ResourceError as error:
        return fail(str(error), 1)
    except OSError as error:
        return fail(f"{error}; free some space or choose another --out, then repeat the command", 1)
    except KeyboardInterrupt:
        return fail("interrupted", 130)


def run_command(args: argparse.Namespace) -> int:
    from nbclient.exceptions import DeadKernelError
    from papermill import PapermillExecutionError

    if "OMP_NUM_THREADS" not in os.environ:  # on tensors this small, torch's threads only wait for each other
        os.environ.setdefault("OPENBLAS_NUM_THREADS", str(os.cpu_count()))
        os.environ["OMP_NUM_THREADS"] = "1"
    stop_when_told(args.time_limit)
    try:
        with ThreadPoolExecutor() as pool:  # in the main thread, papermill would take over the signals
            wait([study := pool.submit(run_study, args)])
        with STOPPING:
            study.result()
    except (DeadKernelError, BrokenExecutor):
        return fail(f"the notebook's kernel died, perhaps for lack of memory; {RESUME}", 1)
    except PapermillExecutionError as error:
        if error.ename == "TimeLimit":
            return fail(f"time limit reached ({error.evalue}); {RESUME}", TIME_LIMIT)
        if kind := {"InputError": InputError, "ResourceError": ResourceError, "OSError": OSError}.get(error.ename):
            raise kind(error.evalue) from None
        if error.ename == "MemoryError":
            return fail(f"there is too little memory; use fewer windows, channels or workers; {RESUME}", 1)
        print(re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback)), file=sys.stderr)  # without colours
        return fail(f"cell {error.exec_count} failed with {error.ename}: {error.evalue}", 1)
    return 0


def fail(message: str, status: int) -> int:
    print("relalign:", " ".join(message.splitlines()), file=sys.stderr)
    return status
