"""What a comparison says about itself: how its numbers were obtained, and what they assume."""

from numpy import ndarray as Array

from relalign.toolkit.comparison import validity
from relalign.toolkit.comparison.evaluators.anchored import AnchoredEvaluator
from relalign.toolkit.comparison.evaluators.base import Evaluator
from relalign.toolkit.comparison.evaluators.linear import TESTED_AXES
from relalign.toolkit.comparison.intervals import FOLDS, MIN_SEEDS_WITHIN
from relalign.toolkit.comparison.nulls import MIN_TRAJECTORIES, Null, can_swap, swap_length
from relalign.toolkit.comparison.options import Options
from relalign.toolkit.comparison.prepared import PreparedSpaces
from relalign.toolkit.comparison.roster import ModelKey, Roster
from relalign.toolkit.readers.table import listing


def describe(
    roster: Roster, evaluators: list[Evaluator], nulls: dict[str, Null], signs: dict[ModelKey, validity.Signs]
) -> list[str]:
    """Write the notes of a finished comparison.

    Args:
        roster: The models that were compared.
        evaluators: Those that scored them.
        nulls: The null of each metric that was tested.
        signs: How strongly each model speaks against the null. Empty if nothing was tested.

    Returns:
        The notes, a line each.

    Example:
        >>> import numpy as np
        >>> evaluator = AnchoredEvaluator(PreparedSpaces(np.array([200]), Options(resamples=0)), ["cosine"])
        >>> describe(Roster({"a": "a.npy", "b": "b.npy"}), [evaluator], nulls={}, signs={})
        ['scores alone, since resamples is 0', 'anchors: 80, drawn 4 times and left out of the score']
    """
    data = evaluators[0].data
    options = data.options
    was_tested = bool(nulls)
    if options.resamples == 0:
        notes = ["scores alone, since resamples is 0"]
    elif can_swap(data.lengths):
        notes = _on_swaps(data.lengths, was_tested)
    else:
        notes = _on_shifts(data.lengths, was_tested)

    notes += _on_seeds(roster, has_intervals=options.resamples > 0)
    notes += _on_signs(signs, roster, was_tested)
    for evaluator in evaluators:
        notes += evaluator.notes()
    uses_anchors = any(isinstance(evaluator, AnchoredEvaluator) for evaluator in evaluators)
    if options.anchors != Options.anchors and not uses_anchors:
        notes.append(f"anchors={options.anchors} has no effect, since only cosine, rank, top1 use anchors")
    notes += _on_subsamples(evaluators, nulls, data.N)
    notes += _on_widths(data, nulls)
    return notes


def _on_swaps(lengths: Array, was_tested: bool) -> list[str]:
    """The method, where there are enough trajectories to swap."""
    fold_count = min(len(lengths), FOLDS)
    on_intervals = f"intervals: 95%, jackknife over {fold_count} folds of whole trajectories, assumed independent"
    if not was_tested:
        return [on_intervals]

    on_p_values = (
        f"p-values: swaps of whole trajectories ({len(lengths)}), assumed independent and alike; a time "
        "course that they all share is part of the null, so p tests for alignment beyond it"
    )
    notes = [on_p_values, on_intervals]
    if lengths.min() < lengths.max():
        T = swap_length(lengths)
        notes.append(
            f"trajectories differ in length: p-values use the first {T} rows of the {(lengths >= T).sum()} "
            "that are at least that long"
        )
    return notes


def _on_shifts(lengths: Array, was_tested: bool) -> list[str]:
    """The method for one series, or for trajectories that cannot be swapped."""
    on_intervals = f"intervals: 95%, jackknife over {FOLDS} consecutive blocks, assumed nearly independent"
    if not was_tested:
        return [on_intervals]

    shifted = "the series" if len(lengths) == 1 else "each trajectory"
    on_p_values = (
        f"p-values: circular shifts of {shifted}, assumed stationary (no trend or transient) and much longer "
        "than its memory"
    )
    notes = [on_p_values, on_intervals]
    if 1 < len(lengths) < MIN_TRAJECTORIES:
        notes.append(
            f"too few trajectories to swap ({len(lengths)}; give {MIN_TRAJECTORIES} or more): "
            "with shifts, a time course that they share counts as alignment"
        )
    elif len(lengths) > 1:
        notes.append("trajectories differ too much in length to swap; cut them to similar lengths")
    elif lengths[0] <= 20:
        notes.append(f"{lengths[0]} rows have too few shifts to show p < 0.05; give more rows")
    return notes


def _on_seeds(roster: Roster, has_intervals: bool) -> list[str]:
    """Which models have several seeds, and what the intervals cover."""
    seed_counts = {repr(roster.labels[model]): len(seeds) for model, seeds in roster.seeds.items()}
    with_several = [f"{name} {count}" for name, count in seed_counts.items() if count > 1]
    with_one = [name for name, count in seed_counts.items() if count == 1]
    if not with_several:
        return []

    note = f"seeds: {listing(with_several)}; scores are means over all pairs of seeds"
    if has_intervals:
        note += ", and intervals cover the choice of seeds"
        if with_one:
            note += f", except of {listing(with_one)}"
        if 2 in seed_counts.values():
            note += "; two seeds make them very wide"

    on_within = "within: a model against itself is the mean over pairs of its different seeds"
    if has_intervals and 2 in seed_counts.values():
        on_within += f"; its interval needs {MIN_SEEDS_WITHIN} seeds or more"
    return [note, on_within]


def _on_signs(signs: dict[ModelKey, validity.Signs], roster: Roster, was_tested: bool) -> list[str]:
    """A note for each sign that some space shows: which spaces, what follows for their tests, and the way out."""
    signs_that_spoil_a_test = set()
    if was_tested:
        signs_that_spoil_a_test = {validity.shared_sign(signs[a], signs[b]) for a, b in roster.pairs}

    notes = []
    for sign, wording in validity.WORDING.items():
        names = [repr(roster.labels[model]) for model, strengths in signs.items() if strengths.get(sign, 0) >= 1]
        if not names:
            continue
        subject = f"space {names[0]} is" if len(names) == 1 else f"spaces {listing(names)} are"
        if sign in signs_that_spoil_a_test:
            harm = f"where null says 'invalid: {sign}' there is no valid test, so the p-value and the interval are NaN"
        else:
            harm = "against another such space there is no valid test, and intervals may be too narrow"
        notes.append(f"{subject} {wording.of_a_space}: {harm}; {wording.fix}")
    return notes


def _on_subsamples(evaluators: list[Evaluator], nulls: dict[str, Null], N: int) -> list[str]:
    """Which numbers rest on fewer than all rows."""
    scored_rows = {metric: len(evaluator.rows) for evaluator in evaluators for metric in evaluator.metrics}
    tested_rows = {metric: len(nulls[metric].rows) for metric in scored_rows if metric in nulls}
    scores = "scores and intervals" if nulls else "scores"

    notes = []
    for numbers, rows_by_metric in [(scores, scored_rows), ("p-values", tested_rows)]:
        for row_count in sorted(set(rows_by_metric.values()) - {N}):
            metrics = ", ".join(metric for metric, rows in rows_by_metric.items() if rows == row_count)
            notes.append(f"{numbers} of {metrics} use a subsample of {row_count} of the {N} rows")
    return notes


def _on_widths(data: PreparedSpaces, nulls: dict[str, Null]) -> list[str]:
    """What was done about wide spaces, and what whitening kept."""
    widths = {repr(label): z.shape[1] for label, z in zip(data.labels, data.spaces, strict=True)}
    notes = []

    linear_metrics = [metric for metric in ("cka", "procrustes") if metric in nulls]
    if linear_metrics:
        most_dimensions = min(len(nulls[linear_metrics[0]].rows), max(widths.values()))
        if most_dimensions > TESTED_AXES:
            metrics = ", ".join(linear_metrics)
            notes.append(f"p-values of {metrics} use the {TESTED_AXES} leading principal axes of a wider space")
    if data.options.whiten:
        notes.append("whitened; dimensions kept: " + listing([f"{name} {k}" for name, k in widths.items()], 30))
    wider_than_long = [name for name, k in widths.items() if k > data.N]
    if wider_than_long:
        notes.append(
            f"more features than rows in {listing(wider_than_long)}: unrelated spaces then score above 0, procrustes "
            "most, so judge by intervals and p-values; check too that rows are samples"
        )
    return notes
