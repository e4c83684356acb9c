"""What the command tries before its first notebook. It is called `elsewhere`, and imports torch only there."""

from pathlib import Path

from relalign.errors import InputError


def look_ahead(profile: str, out: Path, changes: dict, trains: bool, vary: str | None) -> tuple[str, dict]:
    """Refuse what would fail later. Gives what there is to say before the run, and the settings."""
    from relalign._runtime.engine.workers import connect
    from relalign.study import Study

    study = Study(profile, out, changes, fresh=True)
    settings = study.settings
    if vary is not None:
        study.check_ablation(vary)
    with connect(settings.device, 1, settings.scheduler):  # refuses a scheduler that does not answer
        return study.check() if trains else "", vars(settings)


def check_readable(profile: str, out: Path, changes: dict, tables: list[str]) -> None:
    """Refuse tables of other settings, and score the runs again if the method is new."""
    from relalign.study import Study

    study = Study(profile, out, changes)
    for name in tables:
        study.table(name)


def check_subset(out: Path | None, subset: dict) -> None:
    """Refuse systems and models that the study in `out`, or the published one, did not train."""
    from relalign._runtime.results.folder import RUNS
    from relalign._runtime.results.opening import open_results
    from relalign._runtime.results.subset import refuse_unknown_names

    results = open_results(None, out, subset, fresh=False)
    if RUNS not in results.opening_record["files"]:
        raise InputError(f"{out} holds no finished training to choose from; leave out -p systems and -p models")
    refuse_unknown_names(results.opening_record, results.wanted_grid())
