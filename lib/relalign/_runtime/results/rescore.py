"""Scoring a trained study again, by another method, from the latents that its runs kept."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd

from relalign._runtime.engine import store
from relalign._runtime.results.folder import RUNS, SWEEP, Folder, basis_of, latents_file, table_bytes, table_file
from relalign.errors import InputError
from relalign.grid import score_epochs
from relalign.relative import Method, Scorer
from relalign.study.latents import Latents
from relalign.study.settings import SCORING
from relalign.training import best_epoch

TOLERANCE = 1e-4  # tables keep six digits, and machines round differently


def scores_agree(folder: Folder, method: Method) -> bool:
    """Whether a method, in today's code, gives the study's final runs the anchors and scores that are recorded."""
    record = folder.record()
    if RUNS not in record["files"]:
        return True
    runs = folder.table("runs", record)
    for system, rows in runs[~runs.diverged].groupby("system"):
        file = latents_file(system)
        if file not in record["files"] or not folder.path(file).exists():
            continue
        latents = Latents.from_bytes(folder.read(file, record))
        scorer = _scorer(latents, method, len(latents.anchors))
        scores = [scorer(latents.trained[run.model, run.seed]) for run in rows.itertuples()]
        same_anchors = np.array_equal(scorer.anchors, latents.anchors)
        if not (same_anchors and np.allclose(scores, rows.alignment_true, rtol=0, atol=TOLERANCE)):
            return False
    return True


def rescore(folder: Folder, method: Method, today: dict, head: dict) -> None:
    """Rewrite the scores in the tables of the training, and the anchors. What was made from the old ones is set aside.

    `today` is the basis that holds the method, and `head` the study's description for the record.
    """
    record = folder.record()
    sweep, runs, history = (folder.table(name, record) for name in ("sweep", "runs", "history"))
    if "run" not in runs:
        raise InputError("its runs kept too little to be scored again, so run notebook 03")

    latents_files = {}
    curves: dict[str, np.ndarray] = {}  # by run: its alignment with the true system at each epoch
    for system in runs.system.unique():
        latents = Latents.from_bytes(folder.read(latents_file(system), record))
        scorer = _scorer(latents, method, today["scoring"]["anchors"])
        latents_files[latents_file(system)] = replace(latents, anchors=scorer.anchors.numpy()).to_bytes()
        for table in (sweep, runs):
            curves |= _score_rows(table, system, scorer, folder)
    run_of_row = history.merge(runs[["system", "model", "seed", "run"]], how="left").run
    history["alignment_true"] = [curves[run][epoch] for run, epoch in zip(run_of_row, history.epoch, strict=True)]

    tables = {"sweep": sweep, "runs": runs, "history": history}
    files = {table_file(name): table_bytes(table) for name, table in tables.items()} | latents_files
    with folder.change() as change:
        if change.record["files"].get(RUNS) != record["files"][RUNS]:
            raise InputError("it was trained again meanwhile, so run this notebook again from its start")
        change.set_aside([SWEEP])
        _note_the_method(change.record, head)
        for file, content in files.items():
            made = basis_of(record, file)
            labels = made["labels"] | {name: today["labels"][name] for name in ("method", "reference")}
            entry = {name: value for name, value in record["files"][file].items() if name not in ("sha256", "basis")}
            change.add(file, content, made | {"scoring": today["scoring"], "labels": labels}, **entry)
    print(f"The runs are scored again by the new method. The earlier results are in {change.archive}", file=sys.stderr)


def _scorer(latents: Latents, method: Method, anchor_count: int) -> Scorer:
    return Scorer(method.delayed(latents.delays), latents.past, latents.future, anchor_count)


def _score_rows(table: pd.DataFrame, system: str, scorer: Scorer, folder: Folder) -> dict[str, np.ndarray]:
    """Put the new scores of one system's runs into their rows, and give each run's scores by epoch."""
    curves = {}
    for row in table[table.system == system].itertuples():
        state = store.load(folder.root / "store", row.run)
        if state is None:
            raise InputError(f"scoring again needs the runs in {folder.root / 'store'}, so run notebook 03")
        curves[row.run] = score_epochs(state, scorer)
        table.loc[row.Index, "alignment_true"] = curves[row.run][best_epoch(state["history"].tolist())]
        table.loc[row.Index, "alignment_untrained"] = curves[row.run][0]
    return curves


def _note_the_method(record: dict, head: dict) -> None:
    """The record keeps the plugins that the training used, beside one that brings the new method."""
    plugins = list(dict.fromkeys([*record["parameters"].get("plugins", ()), *head["parameters"]["plugins"]]))
    for part in ("changes", "parameters"):
        record[part] |= {name: head[part][name] for name in SCORING if name in head[part]}
        if plugins:
            record[part]["plugins"] = plugins
    for part in ("definitions", "paths"):
        record[part] = record.get(part, {}) | head[part]
