"""What a comparison says about itself: how its numbers were obtained, and what they assume."""

from numpy import ndarray as Array

from relalign.toolkit.readers.table import listing
from relalign.toolkit.similarity import resampling
from relalign.toolkit.similarity.linear import TESTED_AXES
from relalign.toolkit.similarity.roster import Key, Roster
from relalign.toolkit.similarity.spaces import Family
from relalign.toolkit.similarity.validity import SIGNS, shared


def on_method(lengths: Array, roster: Roster, resamples: int, tested: bool) -> list[str]:
    notes = ["scores alone, since resamples is 0"]
    if resamples:
        notes = _on_swaps(lengths) if resampling.can_swap(lengths) else _on_shifts(lengths)
        notes = [note for note in notes if tested or note.startswith("intervals")]
    counts = {repr(roster.labels[key]): len(seeds) for key, seeds in roster.seeds.items()}
    if several := [f"{name} {n}" for name, n in counts.items() if n > 1]:
        single = listing([name for name, n in counts.items() if n == 1])
        covered = ", and intervals cover the choice of seeds" + f", except of {single}" * bool(single)
        covered += "; two seeds make them very wide" * (2 in counts.values())
        notes.append(f"seeds: {listing(several)}; scores are means over all pairs of seeds{covered * bool(resamples)}")
    return notes


def _on_swaps(lengths: Array) -> list[str]:
    notes = [
        f"p-values: swaps of whole trajectories ({len(lengths)}), assumed independent and alike; a time "
        "course that they all share is part of the null, so p tests for alignment beyond it",
        f"intervals: 95%, jackknife over {min(len(lengths), resampling.FOLDS)} folds of whole trajectories, "
        "assumed independent",
    ]
    if lengths.min() < lengths.max():
        T = resampling.swap_length(lengths)
        notes.append(
            f"trajectories differ in length: p-values use the first {T} rows of the {(lengths >= T).sum()} "
            "that are at least that long"
        )
    return notes


def _on_shifts(lengths: Array) -> list[str]:
    N, series = int(lengths.sum()), "the series" if len(lengths) == 1 else "each trajectory"
    notes = [
        f"p-values: circular shifts of {series}, assumed stationary (no trend or transient) and much longer "
        "than its memory",
        f"intervals: 95%, jackknife over {resampling.FOLDS} consecutive blocks, assumed nearly independent",
    ]
    if 1 < len(lengths) < resampling.MIN_TRAJECTORIES:
        notes.append(
            f"too few trajectories to swap ({len(lengths)}; give {resampling.MIN_TRAJECTORIES} or more): "
            "with shifts, a time course that they share counts as alignment"
        )
    elif len(lengths) > 1:
        notes.append("trajectories differ too much in length to swap; cut them to similar lengths")
    elif N <= 20:
        notes.append(f"{N} rows have too few shifts to show p < 0.05; give more rows")
    return notes


def on_signs(signs: dict[Key, dict[str, float]], roster: Roster, tested: bool) -> list[str]:
    """A note for each sign that some space shows: which spaces, what follows for their tests, and the way out."""
    if not signs:
        return []
    signs_that_spoil_a_test = {shared(signs[a], signs[b]) for a, b in roster.couples} if tested else set()

    notes = []
    for sign, (meaning, fix) in SIGNS.items():
        names = [repr(roster.labels[key]) for key, strengths in signs.items() if strengths.get(sign, 0) >= 1]
        if not names:
            continue
        subject = f"space {names[0]} is" if len(names) == 1 else f"spaces {listing(names)} are"
        if sign in signs_that_spoil_a_test:
            harm = f"where null says 'invalid: {sign}' there is no valid test, so the p-value and the interval are NaN"
        else:
            harm = "against another such space there is no valid test, and intervals may be too narrow"
        notes.append(f"{subject} {meaning}: {harm}; {fix}")
    return notes


def on_sizes(kinds: list[Family], nulls: dict[str, resampling.Null], labels: list[str]) -> list[str]:
    work, notes = kinds[0].work, []
    scored = {metric: len(kind.rows) for kind in kinds for metric in kind.metrics}
    tested = {metric: len(null.rows) for metric, null in nulls.items()}
    for what, counts in [("scores and intervals" if nulls else "scores", scored), ("p-values", tested)]:
        for count in sorted(set(counts.values()) - {work.N}):
            names = ", ".join(metric for metric in counts if counts[metric] == count)
            notes.append(f"{what} of {names} use a subsample of {count} of the {work.N} rows")
    widths = {repr(label): z.shape[1] for label, z in zip(labels, work.spaces, strict=True)}
    if cut := [m for m in ("cka", "procrustes") if min(tested.get(m, 0), max(widths.values())) > TESTED_AXES]:
        notes.append(f"p-values of {', '.join(cut)} use the {TESTED_AXES} leading principal axes of a wider space")
    if work.whiten:
        notes.append("whitened; dimensions kept: " + listing([f"{name} {k}" for name, k in widths.items()], 30))
    if wide := [name for name, k in widths.items() if k > work.N]:
        notes.append(
            f"more features than rows in {listing(wide)}: unrelated spaces then score above 0, procrustes "
            "most, so judge by intervals and p-values; check too that rows are samples"
        )
    return notes
