"""`relalign merge`: join studies of different systems or flows, trained at other times or on other machines."""

import argparse
import shutil
import sys
import warnings
from itertools import combinations
from pathlib import Path

import pandas as pd

from relalign._runtime import pairs
from relalign._runtime.atomic import writing
from relalign.errors import InputError
from relalign.study.ledger import enter
from relalign.study.provenance import scoring_changes, training_changes
from relalign.study.results import RUNS, SURVEY, SWEEP, Results, dependents, parse_table, remake, table_bytes


def run(args: argparse.Namespace) -> None:
    merge(args.folders, args.out)
    files = Results(args.out).provenance()["files"].keys()
    analysed = {"tables/alignment.csv", "tables/anchors.csv"} <= files
    flag = "--redraw" if RUNS not in files else "--only 07" if analysed else "--only 05,06,07"
    print(f"the joined study is in {args.out}; draw it with: relalign run --out {args.out} {flag}")


def merge(folders: list[Path], out: Path) -> None:
    """Tables with a `system` column are joined, and latents and stored runs are copied, where a study has them."""
    if len(folders) < 2:
        raise InputError("one study has nothing to be merged with; give two or more folders")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty; choose a new folder for --out")
    parts = [(results := Results(folder), results.provenance()) for folder in folders]
    main = SURVEY if all(SURVEY in record["files"] for _, record in parts) else RUNS
    main = RUNS if all(RUNS in record["files"] for _, record in parts) else main
    for results, record in parts:
        if main not in record["files"]:
            fix = "merge a survey only with surveys" if SURVEY in record["files"] else "run notebook 03 there first"
            raise InputError(f"{results.root} holds no finished training; {fix}")
    for one, other in combinations(parts, 2):
        _check_pair(one, other, main)

    contents, entries = {}, {}
    for file in dict.fromkeys(f for _, record in parts for f in record["files"] if f.startswith(("tables", "latents"))):
        owners = [
            (results, record) for results, record in parts if file in record["files"] and results.path(file).exists()
        ]
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # pandas', on a part's empty columns
            content = _join(file, owners, main, everywhere=len(owners) == len(parts)) if owners else None
        if content:
            contents[file], entries[file] = content, [record["files"][file] for _, record in owners]

    records, joined = [record for _, record in parts], Results(out)
    definitions = {name: value for r in records for name, value in _basis(r, main)["definitions"].items()}
    edited = list(dict.fromkeys(name for r in records for name in _basis(r, main)["labels"]["edited"]))
    with joined.editing() as record:
        record |= _joined_record(records)
        for file, content in contents.items():
            basis = next(_basis(r, file) for r in records if file in r["files"])
            basis = basis | {"definitions": definitions, "labels": basis["labels"] | {"edited": edited}}
            inputs = sorted({name for entry in entries[file] for name in entry["inputs"] if name in contents})
            commits = " ".join(dict.fromkeys(str(entry["commit"]) for entry in entries[file]))
            joined.write(record, file, content, **enter(record, basis) | {"inputs": inputs, "commit": commits})
    for store in filter(Path.is_dir, (folder / "store" for folder in folders)):
        with writing(out / "store"):
            shutil.copytree(store, out / "store", dirs_exist_ok=True)


def _basis(record: dict, file: str) -> dict:
    return record["bases"][record["files"][file]["basis"]]


def _check_pair(one: tuple[Results, dict], other: tuple[Results, dict], main: str) -> None:
    (a, first), (b, second) = one, other
    x, y = _basis(first, main), _basis(second, main)
    if shared := set(parse_table(a.read(main)).system) & set(parse_table(b.read(main)).system):
        raise InputError(f"{a.root} and {b.root} both hold {min(shared)}; merge studies of different systems")
    differences = training_changes(x, y) + scoring_changes(x, y) or training_changes(y, x)
    p, q = first["parameters"], second["parameters"]
    differences += ["other models"] * (set(p["models"]) != set(q["models"]))
    differences += [f"seeds {p['seeds']}, not {q['seeds']}"] * (p["seeds"] != q["seeds"])
    if differences:
        raise InputError(f"{a.root} and {b.root} differ: the first has {differences[0]}; train them with the same")
    if x.get("library") != y.get("library"):
        print(f"{a.root} and {b.root} were trained by different versions of lib; both are recorded", file=sys.stderr)


def _join(file: str, owners: list[tuple[Results, dict]], main: str, everywhere: bool) -> bytes | None:
    contents = [results.read(file, record) for results, record in owners]
    if file.startswith("latents"):
        return contents[0]
    tables, bases = [parse_table(content) for content in contents], [_basis(record, file) for _, record in owners]
    usual = _basis(owners[0][1], main)
    alike = not any(
        training_changes(b, usual) or scoring_changes(b, usual) or b["seeds"] != bases[0]["seeds"] for b in bases
    )
    entries = [record["files"][file] for _, record in owners]
    if alike and file != SWEEP and file not in dependents(owners[0][1], SWEEP):  # it owes nothing to notebook 03
        if not everywhere and str(pairs.maker(file)).startswith(str(pairs.maker(SURVEY))):
            print(f"{file} lacks the flows of some parts; {remake(file)} on them, and merge again", file=sys.stderr)
        if file == SURVEY and pd.concat(tables).groupby("model").choices.nunique().max() > 1:
            print(f"the parts of {file} chose different settings, which its column choices keeps", file=sys.stderr)
        if len(tables) == 1 or "system" not in tables[0]:
            return contents[0]
        source = (rows := pd.concat(tables, keys=range(len(tables)))).index.get_level_values(0).to_series(rows.index)
        return table_bytes(rows[source == source.groupby(rows.system.to_numpy()).transform("min")])  # a system once
    partial = not everywhere and pairs.maker(file) in pairs.MAIN  # the main figures show every system
    if not alike or partial or "system" not in tables[0] or any(entry.get("whole") for entry in entries):
        print(f"{file} cannot be joined from these parts; {remake(file)} on the merged study", file=sys.stderr)
        return None
    return table_bytes(pd.concat(tables))


def _joined_record(records: list[dict]) -> dict:
    record = {name: value for name, value in records[0].items() if name not in ("files", "bases", "notebooks")}
    for name in ("systems", "flows", "plugins"):
        if items := list(dict.fromkeys(item for r in records for item in r["parameters"].get(name, ()))):
            record["parameters"] = record["parameters"] | {name: items}
            if name == "systems" or any(name in r["changes"] for r in records):
                record["changes"] = record["changes"] | {name: items}
    for part in ("definitions", "families", "paths"):
        record[part] = {name: value for r in records for name, value in r.get(part, {}).items()}
    about = ("commit", "finished", "versions", "hardware", "wall_seconds", "definitions")
    own = [r.get("parts") or [_grid(r) | {k: r.get(k) for k in about}] for r in records]
    notebooks: dict[str, dict] = {}
    for number, entry in (item for r in records for item in r["notebooks"].items()):
        notebooks[number] = entry | {"seconds": entry["seconds"] + notebooks.get(number, {}).get("seconds", 0)}
    return record | {"parts": [part for parts in own for part in parts], "notebooks": notebooks}


def _grid(record: dict) -> dict:
    return {name: record["parameters"][name] for name in ("systems", "flows")[: 1 + (SURVEY in record["files"])]}
