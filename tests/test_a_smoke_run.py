"""Every notebook through papermill at the smoke size. The file's name makes this longest test start first."""

import json
import subprocess
import sys

import pandas as pd

from relalign.models import BUILT_IN

COLUMNS = "system model seed epochs val_mse test_mse persistence_mse alignment_true alignment_untrained"


def test_smoke_profile_writes_every_result_and_nothing_outside_its_folder(tmp_path):
    subprocess.run([sys.executable, "-m", "relalign", "run", "--profile", "smoke", "--all"], cwd=tmp_path, check=True)
    out = tmp_path / "runs" / "smoke"
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert len(list(out.glob("notebooks/*.ipynb"))) == 13
    for number in range(1, 9):
        [png] = out.glob(f"figures/fig{number}_*.png")
        assert png.stat().st_size > 10_000 and png.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    runs = pd.read_csv(out / "tables" / "runs.csv")
    assert len(runs) == 2 * 11 * 2 and set(runs.model) == set(BUILT_IN) and runs[COLUMNS.split()].notna().all(axis=None)
    for table in ("claims", "noise", "partial", "input_length", "memory", "stitching"):
        assert len(pd.read_csv(out / "tables" / f"{table}.csv")) and (out / "figures" / f"{table}.png").exists()
    provenance = json.loads((out / "provenance.json").read_text())
    assert {"commit", "parameters", "versions", "hardware", "wall_seconds"} <= provenance.keys()
