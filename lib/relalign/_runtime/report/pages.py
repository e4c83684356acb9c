"""What a site is made of. It has the layout of the repository, so docs/running.md becomes docs/running.html."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from relalign._runtime import notebooks
from relalign._runtime.file_names import substitute_name


@dataclass(frozen=True)
class Page:
    path: str  # of the file that Sphinx reads, such as "docs/running.md"
    text: str  # of that file
    origin: str = ""  # where it lies in the repository, which is where its links start; by default, at `path`
    part: str | None = None  # its heading in the navigation; with None it is reached by links alone
    label: str = ""  # its entry there, in place of its title

    @property
    def name(self) -> str:
        """What Sphinx calls it: the path without the suffix."""
        return os.path.splitext(self.path)[0]


@dataclass(frozen=True)
class Site:
    pages: list[Page]  # in the order of the navigation, the index first
    is_published: bool  # if so it has every page, and a link that leads nowhere is a fault
    files: dict[str, Path] = field(default_factory=dict)  # a study's figures and tables, by their path in the site

    def find_file(self, path: str) -> Path | None:
        """The file or folder that has this path in the site. An installed package has only notebooks/ and lib/."""
        if path in self.files:
            return self.files[path]
        if path.startswith(("/", "..")):
            return None
        if path.startswith("lib/relalign/"):
            file = notebooks.PACKAGE / path.removeprefix("lib/relalign/")
        else:
            file = notebooks.FOLDER.parent / path
        return file if os.path.exists(file) else None


def part_of(notebook: Path) -> str:
    """The heading under which a notebook is listed, such as "Open questions". It is named after its folder."""
    if notebook.parent == notebooks.FOLDER:
        return "The paper"
    return notebook.parent.name.replace("_", " ").capitalize()


def plain_name(name: str) -> str:
    """A file's name in the site. Sphinx would take `*` in it for a pattern, and `<a>` for a link."""
    return name if re.fullmatch(r"\w[\w.-]*", name) else substitute_name(name)
