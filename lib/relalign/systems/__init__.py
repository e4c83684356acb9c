"""The dynamical systems, from their equations to the windows that a model is given.

| module       | what it holds                                                          |
|--------------|------------------------------------------------------------------------|
| equations.py | each system's equations, and the solvers that follow them              |
| sampling.py  | `System`: where each system's trajectories start, and what is observed |
| registry.py  | the systems by name: `load_system`, `add_flow` and `add_map`           |
| dataset.py   | `Dataset`: trajectories, split and z-scored                            |
| windows.py   | `Windows`: the pasts and futures that are cut from them                |
| wake.py      | the cylinder wake, which is read from files                            |
| catalogue.py | the chaotic flows of the dysts package                                 |
"""

from relalign.systems.dataset import Dataset, make_dataset, with_splits
from relalign.systems.windows import Windows, draw_anchors, in_batches, sample_windows, window_starts

__all__ = [
    "Dataset", "Windows", "draw_anchors", "in_batches", "make_dataset", "sample_windows", "window_starts",
    "with_splits",
]  # fmt: skip
