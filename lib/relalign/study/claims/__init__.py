"""How a claim is stated, measured and judged. The claims themselves are in notebook 08."""

from relalign.study.claims.evidence import (
    Evidence,
    anchor_embedder,
    chance_level,
    embeds_like_the_paper,
    matchings,
    pair_table,
    recorded_chance,
)
from relalign.study.claims.judging import (
    ALIGNMENT,
    ALIGNMENT_GAP,
    FAILS,
    HOLDS,
    NO_VERDICT,
    UNDECIDED,
    Claim,
    Estimate,
    Part,
    draw_verdicts,
    estimate,
    judge,
    tally,
    verdicts,
    weigh,
)

__all__ = [
    "ALIGNMENT", "ALIGNMENT_GAP", "FAILS", "HOLDS", "NO_VERDICT", "UNDECIDED", "Claim", "Estimate", "Evidence", "Part",
    "anchor_embedder", "chance_level", "draw_verdicts", "embeds_like_the_paper", "estimate", "judge", "matchings",
    "pair_table", "recorded_chance", "tally", "verdicts", "weigh",
]  # fmt: skip
