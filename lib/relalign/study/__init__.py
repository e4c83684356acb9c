"""What notebooks share: settings, definitions, results and their provenance, and plots."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relalign.study.study import Study

__all__ = ["Study"]


def __getattr__(name: str) -> Any:
    """`Study` is imported at first use, so that the command can check its settings without loading torch."""
    if name != "Study":
        raise AttributeError(f"module 'relalign.study' has no attribute {name!r}")
    from relalign.study.study import Study

    return Study
