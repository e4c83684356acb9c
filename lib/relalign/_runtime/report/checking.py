"""Finding what is broken in a finished site. It reads the HTML as a browser would, and fetches nothing."""

import posixpath
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class ParsedPage(HTMLParser):
    """The anchors that a page has, and the addresses that it refers to."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.anchors = {""}  # "#" alone is the top of the page
        self.addresses: list[str] = []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for name, value in attrs:
            if value and name == "id":
                self.anchors.add(value)
            elif value and name in ("href", "src"):
                self.addresses.append(value)


def broken_links(html: Path) -> list[str]:
    """A line for each link, anchor, picture or script that is not in the site. Other hosts' are not checked."""
    files = {file.relative_to(html).as_posix() for file in html.rglob("*") if file.is_file()}
    page_paths = [path for path in files if path.endswith(".html") and not path.startswith("_static/")]
    pages = {path: ParsedPage(html / path) for path in sorted(page_paths)}

    faults = []
    for path, page in pages.items():
        for written in dict.fromkeys(page.addresses):
            address = urlsplit(written)
            if address.scheme or address.netloc:
                continue
            target = path
            if address.path:
                target = posixpath.normpath(posixpath.join(posixpath.dirname(path), unquote(address.path)))
            if target not in files:
                faults.append(f"{path}: {written} does not exist")
            elif target in pages and unquote(address.fragment) not in pages[target].anchors:
                faults.append(f"{path}: {written} names no heading of that page")
    return faults
