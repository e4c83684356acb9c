"""Scoring a trained folder again, by another method, from the latents that its runs kept."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd

from relalign._runtime.engine import store
from relalign._runtime.engine.run import score_epochs
from relalign.errors import InputError
from relalign.relative import Method, Scorer
from relalign.study.latents import Latents
from relalign.study.ledger import enter
from relalign.study.results import SWEEP, Results, dependents, latents_file, table_bytes, table_file
from relalign.study.settings import SCORING
from relalign.training import best_epoch

TABLES = ("sweep", "runs", "history")


def rescore(results: Results, method: Method, basis: dict, study: dict) -> None:
    """Rewrite the scores in notebook 03's tables, and the anchors. What was made from the old ones is moved aside."""
    sweep, runs, history = map(results.table, TABLES)
    if "run" not in runs:
        lack = "its runs have format 1, which kept no latents of other epochs"
        raise InputError(f"{results.root} cannot take another method, reference or anchors: {lack}; run notebook 03")
    files, curves = {}, {}
    for system in runs.system.unique():
        latents = Latents.from_bytes(results.read(latents_file(system)))
        scorer = Scorer(method.delayed(latents.delays), latents.past, latents.future, basis["scoring"]["anchors"])
        files[latents_file(system)] = replace(latents, anchors=scorer.anchors.numpy()).to_bytes()
        for table in (sweep, runs):
            for row in table[table.system == system].itertuples():
                if (state := store.load(results.root / "store", row.run)) is None:
                    raise InputError(f"scoring again needs the runs in {results.root / 'store'}; run notebook 03")
                curves[row.run] = scores = score_epochs(state, scorer)
                best = best_epoch(state["history"].tolist())
                table.loc[row.Index, ["alignment_true", "alignment_untrained"]] = scores[best], scores[0]
    keys = history.merge(runs[["system", "model", "seed", "run"]], how="left").run
    history["alignment_true"] = np.array([curves[key][epoch] for key, epoch in zip(keys, history.epoch, strict=True)])
    tables: list[pd.DataFrame] = [sweep, runs, history]
    files = {table_file(name): table_bytes(table) for name, table in zip(TABLES, tables, strict=True)} | files

    with results.editing() as record:
        entries = {file: record["files"][file] for file in files}
        results.set_aside(record, {SWEEP} | dependents(record, SWEEP))
        record["notebooks"] = {number: entry for number, entry in record["notebooks"].items() if number <= "04"}
        plugins = list(dict.fromkeys([*record["parameters"].get("plugins", ()), *study["parameters"]["plugins"]]))
        for part in ("changes", "parameters"):
            record[part] |= {name: study[part][name] for name in SCORING if name in study[part]}
            record[part] |= {"plugins": plugins} if plugins else {}
        record |= {part: record.get(part, {}) | study[part] for part in ("definitions", "paths")}
        for file, content in files.items():
            made = record["bases"][entries[file]["basis"]]
            labels = made["labels"] | {name: basis["labels"][name] for name in ("method", "reference")}
            entry = enter(record, made | {"scoring": basis["scoring"], "labels": labels})
            results.write(record, file, content, **entry, inputs=entries[file]["inputs"])
    print(f"The runs are scored again by the new method. The earlier results are in {results.archive}", file=sys.stderr)
