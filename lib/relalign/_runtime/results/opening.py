"""Which results a notebook's parameters mean, and whether its kernel still stands for them."""

import copy
import sys
from pathlib import Path

from relalign._runtime import definition_cells, notebooks
from relalign._runtime.resolve import as_names
from relalign._runtime.results import basis
from relalign._runtime.results.folder import RUNS, Folder, published
from relalign._runtime.results.live import LiveResults
from relalign._runtime.results.overruled import overruled_edits
from relalign._runtime.results.stored import StoredResults
from relalign._runtime.results.subset import refuse_unknown_names
from relalign.errors import InputError
from relalign.models import FAMILIES
from relalign.relative import PAPER_METHOD
from relalign.study import define

PARAMETERS = ("profile", "out", "changes")  # the variables of a notebook's first cell


def open_results(profile: str | None, out: str | Path | None, changes: dict, fresh: bool) -> StoredResults:
    """The results, with the definition cells and the study's plugins loaded."""
    if profile is not None:
        results: StoredResults = LiveResults(own_folder(profile, out), profile, changes, fresh)
    elif out is None:
        results = StoredResults(published(), None, changes)
    else:
        results = _stored_in(own_folder("", out), changes)

    plugins = [results.locate(path) for path in as_names(results.values.get("plugins", ()))]
    if "plugins" not in changes:  # a study may be read on a machine that lacks the plugins that trained it
        plugins = [path for path in plugins if Path(path).exists()]
    definition_cells.load(plugins, definitions_used())
    for model, family in results.opening_record.get("families", {}).items():
        FAMILIES.setdefault(model, family)

    if isinstance(results, LiveResults):
        results.bring_scores_up_to_date()
    elif (notebook := notebooks.running()) and notebook.needs and RUNS in results.opening_record["files"]:
        refuse_unknown_names(results.opening_record, results.wanted_grid())
    return results


def definitions_used() -> list[str]:
    notebook = notebooks.running()
    return notebook.uses if notebook else list(definition_cells.ALL_BUT_CLAIMS)


def remark_on(results: StoredResults) -> None:
    """Say what a reader could otherwise mistake about the study that a notebook has opened."""
    if notebooks.copied_from():
        _say(f"This is a copy of {notebooks.copied_from()}, so it saves no table or figure into the study.")
    if isinstance(results, LiveResults):
        kept = {name: value for name, value in results.changes.items() if name not in results.new_changes}
        for line in overruled_edits(kept):
            _say(line)
    if not results.folder.published or results.figures_to is not None:
        return
    for record_path in sorted((notebooks.CHECKOUT or Path()).glob("runs/*/provenance.json")):
        if (record_path.parent / RUNS).exists():
            _say(f"You also have a study of your own, in runs/{record_path.parent.name}. Set `profile` to see it.")
    if _definitions_are_edited(results):
        _say('The published study does not follow your edited definitions. Set profile = "quick" for one that does.')


def use_the_papers(results: StoredResults, part: str) -> None:
    """For a notebook that only makes sense with the paper's "metric", or its "measurement"."""
    papers = getattr(PAPER_METHOD, part)
    studys = results.basis()["labels"][part]
    results.own_score = {**results.own_score, part: papers}
    if studys != papers:
        _say(f"This notebook is about the {papers}, and uses that as its {part} in place of the study's {studys}.")


class KernelState:
    """A notebook's parameters and definitions when it opened its study. After a change, that study is out of date."""

    def __init__(self, follows_cells: bool) -> None:
        self.follows_cells = follows_cells
        self.parameters = copy.deepcopy(self._parameters())

    def check(self) -> None:
        again = "run this notebook again from its start"
        for name, value in self._parameters().items():
            if self.parameters.get(name, value) != value:
                raise InputError(f"{name} has changed since `study` was opened; {again}")
        cell = definition_cells.saved_since_loading(definitions_used()) if self.follows_cells else None
        if cell:
            raise InputError(f"{cell} was saved after this notebook had started; {again}")

    @staticmethod
    def _parameters() -> dict[str, object]:
        kernel = notebooks.kernel_names()
        return {name: kernel[name] for name in PARAMETERS if name in kernel}


def own_folder(profile: str, out: str | Path | None) -> Folder:
    """JupyterLab runs a notebook in its own folder, but "runs/mine" means the same there as in the terminal."""
    home = notebooks.CHECKOUT or Path()
    if out is None:
        return Folder(home / "runs" / profile)
    in_a_notebooks_folder = Path.cwd().is_relative_to(notebooks.FOLDER)
    if in_a_notebooks_folder and Path(out).parts[:1] == ("runs",) and not Path(out).exists():
        return Folder(home / out)
    return Folder(Path(out))


def _stored_in(folder: Folder, changes: dict) -> StoredResults:
    """The published figures may go into an empty folder, or into one that has a record but no tables."""
    if any(file.startswith("tables/") for file in folder.record()["files"]):
        return StoredResults(folder, folder, changes)
    is_empty = folder.root.is_dir() and not any(folder.root.glob("[!.]*"))
    if is_empty or folder.record_path.exists():
        return StoredResults(published(), folder, changes)
    fix = "check `out`, set a profile to start one there, or make it an empty folder for the published figures"
    raise InputError(f"{folder.root} holds no study; {fix}")


def _definitions_are_edited(results: StoredResults) -> bool:
    made, today = results.basis(), results.todays_basis()
    has_additions = bool(define.current.added_models or define.current.added_systems)
    has_other_models = not set(define.current.models) <= set(made["grid"]["models"])
    return (
        has_additions
        or has_other_models
        or bool(basis.training_changes(made, today) + basis.scoring_changes(made, today))
    )


def _say(line: str) -> None:
    print(line, file=sys.stderr)
