"""How nbval compares outputs: text must match exactly, while progress bars and HTML or LaTeX copies are skipped."""

from typing import Any


def pytest_collectstart(collector: Any) -> None:
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("stderr", "text/html", "text/latex")
