"""Users' text in a CSV file."""

from __future__ import annotations


def text_cell(text: str) -> str:
    """Quoted for CSV, and marked if a spreadsheet would take it for a formula, number or date."""
    digits = text[:1].isdigit() and not text.strip("0123456789.:/-eE+%")
    if digits or text.lstrip()[:1] in ("=", "+", "-", "@") or text[:1] in ("\t", "\r", "'"):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if any(ch in text for ch in ',;"\n\r\t') else text
