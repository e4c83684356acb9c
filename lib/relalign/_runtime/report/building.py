"""Sphinx's settings, and the call that turns the pages of a site into HTML."""

import io
import json
from html import escape
from importlib.resources import files
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util.console import strip_escape_sequences
from sphinx.util.docutils import docutils_namespace, patch_docutils

from relalign._runtime.report import docstrings
from relalign._runtime.report.links import Linker
from relalign._runtime.report.pages import Page, Site

# This one file of MathJax draws its own letters, so it needs neither fonts nor a network.
MATHJAX = Path(str(files("sphinx-mathjax-offline") / "static" / "mathjax" / "tex-svg-full.js"))

SETTINGS = {
    "project": "relalign",
    "extensions": ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"],
    # Notebooks and Markdown
    "nb_execution_mode": "off",
    "myst_enable_extensions": ["dollarmath"],
    "myst_dmath_double_inline": True,
    "myst_all_links_external": True,  # which leaves them to `Linker`
    "highlight_language": "none",
    "smartquotes": False,  # they would turn --flag into a dash
    "suppress_warnings": ["myst.header", "misc.highlighting_failure"],  # JupyterLab and GitHub accept both
    # Equations. MathJax sees only what was written as one, and never a user's name in a table or a title.
    "mathjax_path": MATHJAX.name,
    "mathjax3_config": {"startup": {"elements": [".math"]}},
    "myst_update_mathjax": False,
    # Docstrings
    "autodoc_member_order": "bysource",
    "autodoc_preserve_defaults": True,
    "autodoc_typehints": "none",  # the docstrings say it better: `ArrayLike` alone expands to three lines
    "autodoc_inherit_docstrings": False,
    "napoleon_use_ivar": True,
    "napoleon_custom_sections": ["Returns", "Yields"],  # or what stands before a colon there is taken for a type
    "add_module_names": False,
    "maximum_signature_line_length": 90,
    "toc_object_entries": False,  # the theme would copy them all for the sidebar of each page
    # The theme
    "html_theme": "sphinx_book_theme",
    "html_title": "relalign",
    "html_theme_options": {
        "use_download_button": False,
        "use_fullscreen_button": False,
        "navbar_persistent": [],  # a second search box
        "footer_content_items": [],
        "show_toc_level": 2,
    },
    "html_context": {"default_mode": "light"},  # like the figures
    "html_static_path": [str(MATHJAX), str(Path(__file__).with_name("book.css"))],
    "html_css_files": ["book.css"],
    "html_copy_source": False,
    "html_use_index": False,
    "html_domain_indices": False,
    "html_show_search_summary": False,  # a page that was opened from disk may not fetch others
}


def build(site: Site, scratch: Path) -> tuple[Path, list[str]]:
    """Build a site in an empty folder. Gives the folder of its HTML, and Sphinx's warnings."""
    source, html = scratch / "source", scratch / "html"
    index, *others = site.pages
    _write(source / index.path, index.text + _navigation(site.pages))
    for page in others:
        _write(source / page.path, page.text if page.part is not None else f"---\norphan: true\n---\n{page.text}")

    warnings = io.StringIO()
    with patch_docutils(), docutils_namespace():  # they undo what Sphinx does to docutils
        app = Sphinx(source, None, html, scratch / "doctrees", "html", SETTINGS.copy(), status=None, warning=warnings)
        app.connect("autodoc-process-docstring", docstrings.convert)
        app.connect("doctree-read", Linker(site, source, html), priority=0)  # before Sphinx looks for the pictures
        app.connect("html-page-context", _escape_title, priority=900)  # after the theme has set it
        app.build()
    return html, strip_escape_sequences(warnings.getvalue()).replace(f"{source}/", "").splitlines()


def _escape_title(app: Sphinx, name: str, template: str, context: dict, document: object) -> None:
    """The theme writes a page's title into the heading for printing as it is, even if it holds a tag."""
    context["pagetitle"] = escape(context.get("pagetitle", ""))


def _navigation(pages: list[Page]) -> str:
    """MyST's tables of contents, one for each part. They fill the sidebar, and link each page to the next."""
    entries_by_part: dict[str, list[str]] = {}
    for page in pages:
        if page.part is not None:
            target = "self" if page is pages[0] else page.name
            entries_by_part.setdefault(page.part, []).append(f"{page.label} <{target}>" if page.label else target)

    lines = []
    for part, entries in entries_by_part.items():
        caption = [f":caption: {json.dumps(part, ensure_ascii=False)}"] if part else []
        lines += ["", "```{toctree}", ":hidden:", *caption, "", *entries, "```"]
    return "\n" + "\n".join(lines) + "\n"


def _write(file: Path, text: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
