"""`python docs/quotes` rewrites the generated passages of the README and the docs."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # Python put the package's own folder there, not its parent
    from quotes.pages import PAGES, rewrite

    sys.exit(rewrite(PAGES))
