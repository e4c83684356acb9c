"""What the command tries before its first notebook. It is called `elsewhere`, and imports torch only there."""

from pathlib import Path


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
