"""Links are written for GitHub and JupyterLab. Here each becomes a link of the site, as Sphinx reads its page."""

import posixpath
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from docutils import nodes
from sphinx.application import Sphinx

from relalign._runtime.report.pages import Page, Site, plain_name

NO_PICTURE = "(This picture is not in this report.)"


@dataclass(frozen=True)
class Linker:
    site: Site
    source: Path  # the folder that Sphinx reads
    html: Path  # and the one that it writes

    def __call__(self, app: Sphinx, document: nodes.document) -> None:
        page = next(page for page in self.site.pages if page.name == app.env.docname)
        if page.path.endswith(".rst"):  # the API reference, whose links are Sphinx's own
            return
        for section in document.findall(nodes.section):
            _prepare_heading(section, page)
        for link in list(document.findall(nodes.reference)):
            if "refuri" in link and _is_local(link["refuri"]):
                self._redirect(link, page)
        for picture in list(document.findall(nodes.image)):
            if "width" not in picture:  # with one, Sphinx links a picture to its full size. book.css takes it back
                picture["width"] = "100%"
                picture["classes"].append("own-width")
            if _is_local(picture["uri"]) and not _is_output(picture):
                self._supply(picture, page)

    def _redirect(self, link: nodes.reference, page: Page) -> None:
        address = urlsplit(link["refuri"])
        link["internal"] = True
        if not address.path:
            return

        path = _path_in_repository(address.path, page)
        target = self._page_at(path)
        file = self.site.find_file(path)
        is_a_page_elsewhere = path.endswith((".ipynb", ".md"))  # such as a notebook that the study did not run
        if target:
            anchor = f"#{address.fragment}" if address.fragment else ""
            link["refuri"] = _address(f"{target.name}.html", page) + anchor
        elif file and file.is_file() and not is_a_page_elsewhere:
            link["refuri"] = _address(_copy(file, self.html, path), page)
        elif file or not self.site.is_published:
            link.replace_self(link.children)
        # Any other link stays as it was written, for the check to report.

    def _supply(self, picture: nodes.image, page: Page) -> None:
        path = _path_in_repository(urlsplit(picture["uri"]).path, page)
        file = self.site.find_file(path)
        if file and file.is_file():
            picture["uri"] = "/" + _copy(file, self.source, path)
        elif not self.site.is_published:
            picture.replace_self(nodes.emphasis(text=NO_PICTURE))

    def _page_at(self, path: str) -> Page | None:
        """A notebook is found by its name alone, since those of an earlier release lay in other folders."""
        for page in self.site.pages:
            is_that_notebook = path.endswith(".ipynb") and posixpath.basename(page.origin) == posixpath.basename(path)
            if is_that_notebook or path == (page.origin or page.path):
                return page
        return None


def _prepare_heading(section: nodes.section, page: Page) -> None:
    """A heading gets the anchor that JupyterLab gives it, and in a Markdown file also the one that GitHub does."""
    heading = section[0]
    for tag in list(heading.findall(nodes.raw)):  # as in "Results for <mine>": the theme repeats it all over the site
        tag.parent.replace(tag, nodes.Text(tag.astext()))

    anchors = [heading.astext().replace(" ", "-")]
    if page.path.endswith(".md"):
        anchors.append(re.sub(r"[^\w-]", "", anchors[0]).lower())
    for anchor in anchors:
        if anchor not in section.document.ids and not re.search(r'[<>"&]', anchor):  # docutils does not escape it
            section["ids"].append(anchor)
            section.document.ids[anchor] = section


def _copy(file: Path, folder: Path, path: str) -> str:
    """Copy a file to about this path in a folder, and give the exact one."""
    path = "/".join(map(plain_name, path.split("/")))
    (folder / path).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file, folder / path)
    return path


def _is_local(address: str) -> bool:
    return not re.match(r"[a-zA-Z][\w+.-]*:|//", address)


def _is_output(node: nodes.Element) -> bool:
    """Whether it is the output of a cell, which MyST-NB takes care of."""
    while node.parent is not None:
        node = node.parent
        if node.get("nb_element") == "cell_code_output":
            return True
    return False


def _path_in_repository(link: str, page: Page) -> str:
    folder = posixpath.dirname(page.origin or page.path)
    return posixpath.normpath(posixpath.join(folder, unquote(link)))


def _address(path: str, page: Page) -> str:
    """How a page refers to a path of the site."""
    return quote(posixpath.relpath(f"/{path}", posixpath.dirname(f"/{page.path}")))
