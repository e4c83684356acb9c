"""For the tests and the doctests alike."""

import os
from collections.abc import Iterator

import matplotlib.pyplot as plt
import pytest

from relalign import measurements, metrics, models, relative, training
from relalign._runtime import notebooks, notices
from relalign.study import define
from relalign.systems import registry

os.environ[notebooks.PLAIN_STYLE] = "1"  # the committed outputs are in the study's look, and nbval compares their sizes


@pytest.fixture(autouse=True)
def registries() -> Iterator[None]:
    """Whatever a test defines ends with it."""
    tables = [models.MODELS, models.SEARCHES, models.FAMILIES, training.LOSSES, relative.METHODS, registry.SYSTEMS]
    tables.append(vars(define.current))
    tables += [metrics.METRICS, measurements.MEASUREMENTS]
    before = [dict(table) for table in tables]
    yield
    for table, entries in zip(tables, before, strict=True):
        table.clear()
        table.update(entries)
    notices.ALREADY_SAID.clear()
    plt.close("all")
