"""The passages of the README and the docs that quote the published tables in figures/data.

A page marks whole paragraphs, list items or tables, with a line before them and a line after:

    <!-- generated: verdicts.totals -->
    <!-- end -->

`python docs/quotes` puts between these lines what the function `totals` in verdicts.py returns, wrapped to the page's
width. To add a passage, write a function and mark its place. To reword one, edit the function and not the page. To drop
one, delete both. Inside a list, indent the marks like an item's second line, or they split the list in two.

A sentence that states a direction, such as "rises", has a `require` beside it. When the tables no longer support the
sentence, the command names the passage and fails.
"""
