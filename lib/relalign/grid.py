"""The released home of `train` and `Run`, which scripts may go on importing from here."""

from relalign.engine.grid import Run, train

__all__ = ["Run", "train"]
