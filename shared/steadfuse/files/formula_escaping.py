"""Escape text that a spreadsheet would run as a formula, and unescape it on reading."""

import re

# Leading or trailing whitespace is escaped too, because the reader strips unescaped text.
_NEEDS_ESCAPE_PATTERN = re.compile(r"'*(?:[=+\-@\s].*|.*\s)", re.S)


def escape_formula(text: str) -> str:
    return f"'{text}" if _NEEDS_ESCAPE_PATTERN.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and _NEEDS_ESCAPE_PATTERN.fullmatch(text[1:]) else text.strip()
