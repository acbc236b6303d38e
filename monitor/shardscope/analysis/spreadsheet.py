"""CSV that is safe to open in a spreadsheet, although it holds users' names."""

from __future__ import annotations

import csv
from collections.abc import Iterable

_ALSO_QUOTED = ";\t\r\n"
"""Some spreadsheets split a cell at a semicolon or a tab, where a formula could then begin.
``csv.writer`` quotes any cell with a character of its line terminator, so it gets these as one.
"""


def as_text(text: str) -> str:
    """Put ``'`` before a text that a spreadsheet would take for a formula, number or date."""
    is_number = text[:1].isdigit() and not text.strip("0123456789.:/-eE+%")
    is_formula = text.lstrip()[:1] in ("=", "+", "-", "@") or text[:1] in ("\t", "\r")
    return "'" + text if is_number or is_formula or text.startswith("'") else text


def csv_lines(rows: Iterable[Iterable[object]]) -> list[str]:
    """Encode each row as CSV, without a line break. Pass users' names through ``as_text`` first."""
    lines = _Lines()
    csv.writer(lines, lineterminator=_ALSO_QUOTED).writerows(rows)
    return lines


class _Lines(list[str]):
    """The file that ``csv.writer`` writes to, with one call for each row."""

    def write(self, line: str) -> None:
        self.append(line.removesuffix(_ALSO_QUOTED))
