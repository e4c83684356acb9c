"""Users' names inside Markdown."""

import re


def as_text(text: object) -> str:
    """Markdown that shows exactly this text, on one line. A character given by its number is never markup."""
    return re.sub(r"[^\w ,]|_", lambda character: f"&#{ord(character[0])};", " ".join(str(text).split()))
