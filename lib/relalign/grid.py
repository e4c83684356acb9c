"""The released home of `train` and `Run`, which scripts may go on importing from here."""

from relalign.engine.grid import train
from relalign.engine.run import Run
from relalign.errors import TimeLimit

__all__ = ["Run", "TimeLimit", "train"]
