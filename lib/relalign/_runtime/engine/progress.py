"""The progress bar of training: a line of text in a terminal, and a picture in a notebook.

A notebook paints whatever comes through stderr red, like an error, so there the bar is a piece of HTML. It has no
plain text, so nbval does not compare it. Under `relalign run` only stderr reaches the user, so there it is text.
"""

import html
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from tqdm import tqdm


class TextBar:
    """A bar on stderr. It appears only after a few seconds, so that short trainings leave a terminal clean."""

    FORMAT = "{desc}: {n}/{total} runs |{bar:25}| {elapsed} spent, {remaining} left"
    DELAY_SECONDS = 3

    def __init__(self, label: str) -> None:
        self.label = label
        self.bar: tqdm | None = None

    def start(self, total: int, finished: int) -> None:
        """Training begins, with some of the runs finished already."""
        self.close()
        timing = {"smoothing": 0, "mininterval": 2, "delay": self.DELAY_SECONDS}
        self.bar = tqdm(desc=self.label, total=total, initial=finished, bar_format=self.FORMAT, **timing)

    def update(self, newly_finished: int) -> None:
        """A result or a checkpoint has arrived."""
        if self.bar is not None and newly_finished > 0:
            self.bar.update(newly_finished)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()


class NotebookBar:
    """A bar in a cell's output. It appears at once, and goes away again if there was nothing to train."""

    SECONDS_BETWEEN_UPDATES = 0.2

    def __init__(self, label: str, total: int) -> None:
        from IPython.display import DisplayHandle

        self.label = label
        self.total = total
        self.finished = 0
        self.finished_at_start = 0
        self.start_time: float | None = None
        self.last_shown = 0.0
        self.output = DisplayHandle()
        self.output.display({"text/html": self._as_html()}, raw=True)

    def start(self, total: int, finished: int) -> None:
        """Training begins, with some of the runs finished already."""
        self.total = total
        self.finished = finished
        self.finished_at_start = finished
        self.start_time = time.monotonic()
        self._show(self._as_html())

    def update(self, newly_finished: int) -> None:
        """A result or a checkpoint has arrived."""
        self.finished += newly_finished
        if time.monotonic() - self.last_shown >= self.SECONDS_BETWEEN_UPDATES:
            self._show(self._as_html())

    def close(self) -> None:
        self._show("" if self.start_time is None else self._as_html())

    def _show(self, content: str) -> None:
        self.output.update({"text/html": content}, raw=True)
        self.last_shown = time.monotonic()

    def _as_html(self) -> str:
        bar = f'<progress value="{self.finished}" max="{self.total}"></progress>'
        text = f"{html.escape(self.label)}: {bar} {self.finished}/{self.total} runs"
        if self.start_time is None:
            return text

        seconds_spent = time.monotonic() - self.start_time
        text += f", {tqdm.format_interval(seconds_spent)} spent"
        trained_count = self.finished - self.finished_at_start
        if trained_count > 0 and self.finished < self.total:
            seconds_left = seconds_spent / trained_count * (self.total - self.finished)
            text += f", {tqdm.format_interval(seconds_left)} left"
        return text


ProgressBar = TextBar | NotebookBar


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[ProgressBar]:
    """The kind of bar that suits where this process's output goes."""
    bar = NotebookBar(label, total) if _user_reads_a_notebook() else TextBar(label)
    with closing(bar):
        yield bar


def _user_reads_a_notebook() -> bool:
    """Whether this process is a Jupyter kernel, and not one that `relalign run` has started."""
    if os.environ.get("RELALIGN_COMMAND") or "IPython" not in sys.modules:
        return False
    shell = sys.modules["IPython"].get_ipython()
    return hasattr(shell, "kernel")
