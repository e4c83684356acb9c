"""Which pages a site has, and in which order."""

import posixpath
import re
from dataclasses import replace
from pathlib import Path

from relalign._runtime import notebooks
from relalign._runtime.markdown import as_text
from relalign._runtime.report.notebook_pages import chapter
from relalign._runtime.report.pages import Page, Site, part_of, plain_name
from relalign._runtime.report.reference import reference_pages
from relalign._runtime.report.study_page import name_of, study_files, study_page
from relalign._runtime.results.folder import Folder

MANUAL = "Manual"


def published_site(checkout: Path) -> Site:
    """The committed notebooks, the README, the docs and the API reference."""
    chapters = []
    for notebook in notebooks.find().values():
        if notebook.path.exists():  # a .py alone has no outputs
            chapters.append(_notebook_page(notebook.path, notebook.path))

    readme = replace(_markdown_page(checkout / "README.md", ""), label="In short")
    changelog = _markdown_page(checkout / "CHANGELOG.md", MANUAL)
    pages = [_start_page(), readme, *chapters, *_manual(checkout, MANUAL), changelog, *reference_pages()]
    return _with_sources(Site(pages, is_published=True))


def study_site(folder: Folder, record: dict) -> Site:
    """A study's executed notebooks, figures and tables. In a clone, the docs that the notebooks link to come along."""
    sources = {notebook.path.name: notebook.path for notebook in notebooks.find().values()}
    chapters = []
    for file in sorted(record["files"]):
        kind, _, name = file.partition("/")
        if kind == "notebooks" and folder.path(file).is_file():
            source = sources.get(name, notebooks.FOLDER / "other_notebooks" / name)  # since merged, or renamed
            chapters.append(_notebook_page(folder.path(file), source))

    files = study_files(folder, record)
    pages = [_start_page_of_study(folder), study_page(folder, record, files), *chapters]
    if notebooks.CHECKOUT:
        pages += _manual(notebooks.CHECKOUT, f"{MANUAL}, on the published study")
    return _with_sources(Site(pages, is_published=False, files=files))


def _start_page() -> Page:
    text = notebooks.START_PAGE.read_text(encoding="utf-8")
    return Page("index.md", text, origin=f"notebooks/{notebooks.START_PAGE.name}", part="", label="Start here")


def _start_page_of_study(folder: Folder) -> Page:
    page = _start_page()
    title, _, rest = page.text.partition("\n")
    note = (
        f"> This is the report of the study in {name_of(folder)}: see [its settings, figures and tables](../study.md)."
        " Its notebooks show that study's results, and one that was not run has no link."
    )
    return replace(page, text=f"{title}\n\n{note}\n{rest}")


def _notebook_page(file: Path, source: Path) -> Page:
    """`file` holds the outputs, and `source` is the place of that notebook in the repository."""
    origin = source.relative_to(notebooks.FOLDER.parent)
    path = "/".join(map(plain_name, origin.parts))
    return Page(path, chapter(file), origin=origin.as_posix(), part=part_of(source))


def _markdown_page(file: Path, part: str) -> Page:
    origin = file.relative_to(notebooks.FOLDER.parent)
    path = "/".join(map(plain_name, origin.parts))
    return Page(path, file.read_text(encoding="utf-8"), origin=origin.as_posix(), part=part)


def _manual(checkout: Path, part: str) -> list[Page]:
    """The docs, in the order of the README's table of contents, which has its last link to each. Others follow."""
    readme = (checkout / "README.md").read_text(encoding="utf-8")

    def position(page: Page) -> int:
        link = f"({page.origin})"
        return readme.rindex(link) if link in readme else len(readme)

    return sorted([_markdown_page(file, part) for file in sorted(checkout.glob("docs/*.md"))], key=position)


def _with_sources(site: Site) -> Site:
    """Add a page for each Python file that a page links to, since a browser would only download the file."""
    paths = set()
    for page in site.pages:
        for link in re.findall(r"\]\(([\w./-]+\.py)\)", page.text):
            paths.add(posixpath.normpath(posixpath.join(posixpath.dirname(page.origin), link)))

    listings = []
    for path in sorted(paths):
        if file := site.find_file(path):
            text = f"# {as_text(path)}\n\n~~~~~~~~python\n{file.read_text(encoding='utf-8')}\n~~~~~~~~\n"
            listings.append(Page(f"{path}.md", text, origin=path))
    return replace(site, pages=site.pages + listings)
