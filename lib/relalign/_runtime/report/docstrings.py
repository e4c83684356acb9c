"""Docstrings are written like the docs, with `code` and tables in Markdown. Autodoc reads reStructuredText."""

import re
from itertools import groupby

INLINE = re.compile(r"`(?P<code>[^`]+)`|(?P<emphasis>(?<![\w*])(\*\*?)\w[\w ]*\3(?![\w*]))|(?<!\\)[*|`]|(?<=\w)_\b")


def convert(app: object, kind: str, name: str, documented: object, options: object, lines: list[str]) -> None:
    """Autodoc calls this with the lines of each docstring, to be changed in place."""
    converted = []
    for _, group in groupby(lines, key=lambda line: bool(line.strip())):
        block = list(group)
        if block[0].lstrip().startswith(">>>"):
            converted += block
        elif len(block) > 2 and block[1].startswith("|-"):
            converted += _table(block)
        elif block[0].startswith("    ") and converted[-1:] == [""] and not _is_in_a_list(converted):
            converted += ["::", "", *block]  # a formula or a command
        else:
            converted += map(_inline, block)
    lines[:] = converted


def _is_in_a_list(lines_before: list[str]) -> bool:
    """Whether an indented paragraph after these lines goes on with an argument, or an item."""
    starts = [line for line in lines_before if line and not line.startswith(" ")]
    return bool(starts) and starts[-1].startswith((":", "- ", ".. "))


def _table(lines: list[str]) -> list[str]:
    header, _rule, *rows = lines
    table = [".. list-table::", "   :header-rows: 1", ""]
    for row in [header, *rows]:
        first, *others = [_inline(cell.strip()) for cell in row.strip("| ").split("|")]
        table += [f"   * - {first}", *(f"     - {cell}" for cell in others)]
    return table


def _inline(line: str) -> str:
    """Code stays code and emphasis stays emphasis. Any other star or bar, as in |a| * b, is only that."""

    def replace(match: re.Match[str]) -> str:
        if match["code"]:
            return rf"\ ``{match['code'].strip()}``\ "  # the escaped spaces vanish, and let it touch a word
        return match["emphasis"] or "\\" + match[0]

    return INLINE.sub(replace, line)
