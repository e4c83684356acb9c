"""Ablations: train the same runs under several conditions, and measure each one's effect, paired by seed.

| module        | what it holds                                                                  |
|---------------|--------------------------------------------------------------------------------|
| running.py    | `ablate`, which goes through the steps below                                   |
| conditions.py | from `vary` to a list of conditions                                            |
| planning.py   | each condition's jobs and windows; the refusal of a setting without use        |
| draws.py      | the trajectories that each seed gets under each condition                      |
| effects.py    | the scores of the runs, and the differences between conditions, with intervals |
| result.py     | `Ablation`: the two tables, and the LaTeX                                      |
| drawing.py    | its figure                                                                     |
"""

from relalign.ablation.planning import Cell, with_options
from relalign.ablation.result import Ablation
from relalign.ablation.running import ablate

__all__ = ["Ablation", "Cell", "ablate", "with_options"]
