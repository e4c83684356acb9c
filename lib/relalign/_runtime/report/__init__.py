"""The static site of `--report`. Sphinx and MyST-NB write all its HTML, and no notebook is executed.

| module | what it holds |
|---|---|
| contents.py | which pages the published site has, and which a study's |
| pages.py | `Page` and `Site`, and how a user's text and file names enter them |
| notebook_pages.py | a notebook as a chapter: folded set-up, and no widgets |
| study_page.py | a study's settings, figures and tables |
| reference.py, docstrings.py | the API reference |
| building.py | Sphinx's settings, and the call |
| links.py | from the links of the repository to those of the site |
| checking.py | finds broken links, anchors and pictures in the finished HTML |
| placing.py | puts the site in its folder, and touches no other file |
"""
