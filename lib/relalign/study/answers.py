"""The plain sentences with which a notebook ends. Their numbers and their verbs come from the study that is shown."""

import re
import textwrap
from collections.abc import Iterable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from relalign._runtime.markdown import as_text
from relalign.stats import verdict

FAMILY_NAMES = {"mlp": "MLPs", "gru": "RNNs", "transformer": "transformers", "esn": "the ESN"}
NAMES_IN_A_SENTENCE = {
    "lorenz": "Lorenz",
    "double_pendulum": "the double pendulum",
    "double_pendulum_chaotic": "the chaotic pendulum",
    "skew_product": "the skew product",
    "cylinder_wake": "the cylinder wake",
    "limit_cycle": "the limit cycle",
    "hopf": "the Hopf system",
    "logistic_map": "the logistic map",
    "mlp": "the MLP",
    "koopman_mlp": "the Koopman MLP",
    "node_mlp": "the neural-ODE MLP",
    "gru": "the GRU",
    "ar_gru": "the autoregressive GRU",
    "koopman_gru": "the Koopman GRU",
    "node_gru": "the neural-ODE GRU",
    "transformer": "the transformer",
    "koopman_transformer": "the Koopman transformer",
    "node_transformer": "the neural-ODE transformer",
    "esn": "the ESN",
}
NOTHING_TO_SAY = "This study is too small to say."


def conclude(sentences: Iterable[str]) -> None:
    """Show some sentences as a paragraph of the notebook's text.

    Args:
        sentences: one with a number that is NaN is left out, so a study of one seed or one model says what it can.

    Example:
        >>> conclude([f"The error is {0.25}.", f"Two seeds align at {float('nan')}."])
        The error is 0.25.
    """
    from IPython.display import display

    known = [sentence for sentence in sentences if not re.search(r"\bnan\b", sentence)]
    display(_Paragraph(" ".join(known) or NOTHING_TO_SAY))


class _Paragraph(str):
    def __repr__(self) -> str:
        return textwrap.fill(self, 110)

    def _repr_markdown_(self) -> str | None:
        could_start_a_formula = "$" in self or "\\" in self  # MathJax finds these however they are escaped
        return None if could_start_a_formula else f"> {as_text(self)}"


def name_of(name: str) -> str:
    """What a sentence calls a system or a model.

    Args:
        name: as the tables have it.

    Returns:
        The name with its article. One of the user's own stays as it is.

    Example:
        >>> name_of("logistic_map"), name_of("ar_gru"), name_of("my_data")
        ('the logistic map', 'the autoregressive GRU', 'my_data')
    """
    return NAMES_IN_A_SENTENCE.get(name, name)


def listing(items: Iterable[object]) -> str:
    """Some things, as a sentence lists them.

    Args:
        items: any number of them.

    Returns:
        The list, or "none".

    Example:
        >>> listing(["a", "b", "c"]), listing(["a"]), listing([])
        ('a, b and c', 'a', 'none')
    """
    *all_but_the_last, last = [str(item) for item in items] or ["none"]
    return f"{', '.join(all_but_the_last)} and {last}" if all_but_the_last else last


def direction(differences: ArrayLike, above: str, below: str, unclear: str) -> str:
    """The words for the side of 0 on which a 95% interval lies, as `stats.verdict` finds it.

    Args:
        differences: one for each seed, or each flow.
        above: the words for an interval above 0.
        below: those for one below 0.
        unclear: those for any other.

    Returns:
        One of the three.

    Example:
        >>> direction([-1.0, 0.5, 2.0], "rises", "falls", "does not clearly change")
        'does not clearly change'
    """
    return {"higher": above, "lower": below}.get(verdict(differences), unclear)


def yes_or_no(verdict: str) -> str:
    """A verdict of notebook 08's kind, as the answer to a question.

    Args:
        verdict: "holds", "does not hold", or any other.

    Returns:
        "yes", "no", or "not clearly".

    Example:
        >>> yes_or_no("does not hold"), yes_or_no("undecided")
        ('no', 'not clearly')
    """
    return {"holds": "yes", "does not hold": "no"}.get(verdict, "not clearly")


def factor(ratio: float) -> str:
    """A ratio to two significant digits, without an exponent.

    Args:
        ratio: above 0, or NaN.

    Returns:
        The number as text.

    Example:
        >>> factor(1463.2), factor(1.06), factor(0.000455)
        ('1,500', '1.1', '0.00046')
    """
    rounded = float(f"{ratio:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else np.format_float_positional(rounded, trim="-")


def networks_of(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs whose latent was trained: without the ESN, and without those that diverged.

    Args:
        runs: has the columns `model` and `diverged`.

    Returns:
        Those rows.

    Example:
        >>> runs = pd.DataFrame({"model": ["mlp", "gru", "esn"], "diverged": [False, True, False]})
        >>> networks_of(runs).model.tolist()
        ['mlp']
    """
    return runs[~runs.diverged.astype(bool) & (runs.model != "esn")]


def one_system(table: pd.DataFrame, preferred: str) -> tuple[str, pd.DataFrame]:
    """The system of which an answer speaks, since a short one cannot speak of all.

    Args:
        table: has the column `system`.
        preferred: the system to take. If the table lacks it, its first is taken.

    Returns:
        What a sentence calls the system, and its rows.

    Example:
        >>> name, rows = one_system(pd.DataFrame({"system": ["hopf", "hopf", "mine"]}), "lorenz")
        >>> name, len(rows)
        ('the Hopf system', 2)
    """
    systems = list(table.system.unique())
    system = preferred if preferred in systems or not systems else systems[0]
    return name_of(system), table[table.system == system]
