import shutil
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest

from relalign.cli import publish
from relalign.errors import InputError
from relalign.study.results import Results


def finished(numbers, seconds):
    return {"notebooks": {number: {"seconds": seconds} for number in numbers.split()}}


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A finished run, and an earlier publication to put it into."""
    run = Results(Path(shutil.copytree(Path(__file__).parent / "format1", tmp_path / "run")))
    target = Results(tmp_path / "figures", published=True)
    run.save_provenance(run.provenance() | {"profile": "quick"} | finished("03 04 05 06 07", seconds=1))
    run.save_table("runs", pd.DataFrame({"run": ["new"]}))
    target.save_provenance(finished("03 09", seconds=100))
    for name in ("runs", "noise"):
        target.save_table(name, pd.DataFrame({"run": ["old"]}))
    monkeypatch.setattr(publish, "published", lambda: target)
    return run, target


def test_publishing_replaces_what_was_run_and_refreshes_the_notebooks(folders, tmp_path):
    run, target = folders
    source = f"import sys\nprint('progress', file=sys.stderr)\nopen({str(target.path('tables', 'runs.csv'))!r}).read()"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)]), path := tmp_path / "a.ipynb")
    publish.publish(run, [path])

    assert [target.table(name).run[0] for name in ("runs", "noise")] == ["new", "old"]
    assert target.provenance()["wall_seconds"] == 5 * 1 + 100
    np.testing.assert_allclose(*(r.latents("lorenz").trained["mlp", 0] for r in folders), rtol=1e-3, atol=1e-6)
    [cell] = nbformat.read(path, as_version=4).cells
    assert cell.execution_count == 1 and [o.data["text/plain"] for o in cell.outputs] == [repr("run\nnew\n")]


def test_an_unfinished_run_is_not_published(folders):
    run, target = folders
    run.save_provenance(run.provenance() | finished("03 04 05", seconds=1))
    with pytest.raises(InputError, match="lacks notebooks 06,07"):
        publish.publish(run, [])
    assert target.table("runs").run[0] == "old"
