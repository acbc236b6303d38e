"""Globs on the names of rows."""

from __future__ import annotations

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

ROOT = "(root)"

_WILDCARD = re.compile(r"[*?\[]")
_NUMBERED = re.compile(r"((?:[^.:]+\.)*?)([0-9]+)([.:].*)?", re.DOTALL)


class Globs:
    """Matches a name if any pattern does. A module's pattern covers all of its outputs."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns = tuple(patterns)
        self._exact = frozenset(self.patterns)
        # A long list of plain names must not become one long expression.
        expressions = [fnmatch.translate(glob) for glob in self.patterns if _WILDCARD.search(glob)]
        self._match = re.compile("|".join(expressions) or "(?!)").match

    def __contains__(self, name: str) -> bool:
        if name in self._exact or self._match(name):  # An exact name may have brackets in it.
            return True
        return ":" in name and module_of(name) in self

    def modules(self) -> Globs:
        """The patterns of the modules whose outputs these patterns select."""
        return Globs({*self.patterns, *map(module_of, self.patterns)})


def module_of(name: str) -> str:
    """The module of an output: ``attention`` for ``attention:1``."""
    return name.partition(":")[0]


def parent_of(name: str) -> str:
    """The module that a module or a weight belongs to."""
    return name.rpartition(".")[0] or ROOT


def ancestors_of(name: str) -> Iterator[str]:
    """The modules around a name, from its parent outwards."""
    while name != ROOT:
        name = parent_of(name)
        yield name


def path_to(name: str) -> list[str]:
    """The names from the outermost module down to a name itself: ``a``, ``a.b``, ``a.b:1``."""
    module = module_of(name)
    path = [module[: dot.start()] for dot in re.finditer(r"(?<=[^.])\.(?=.)", module)]
    return [*path, module, name] if module not in ("", name) else [*path, name]


def split_number(name: str) -> tuple[str, int, str] | None:
    """Split a name at its layer's number, which is the first: ``("layers.", 3, ".mlp")``."""
    match = _NUMBERED.fullmatch(name)
    return match and (match[1], int(match[2]), match[3] or "")


def is_layer(name: str) -> bool:
    parts = split_number(name)
    return parts is not None and not parts[2]


def layer_around(name: str) -> str | None:
    """The numbered layer that a name is in: ``layers.3`` for ``layers.3.mlp``."""
    parts = split_number(name)
    return None if parts is None else f"{parts[0]}{parts[1]}"


def split_kind(pattern: str, kinds: Collection[str]) -> tuple[str | None, str]:
    """Take a leading ``kind:`` off a pattern."""
    kind, colon, rest = pattern.partition(":")
    return (kind, rest) if colon and kind in kinds else (None, pattern)


def require_match(option: str, pattern: str, names: Collection[str]) -> None:
    """Raise ``ValueError``, with the nearest names, unless the pattern matches one of them."""
    globs = Globs([pattern]).modules()
    if not any(name in globs for name in names):
        raise ValueError(f"{option}={pattern!r} matches nothing; {suggestion(pattern, names)}")


def suggestion(pattern: str, names: Collection[str]) -> str:
    """Advice for someone who asked for ``pattern`` and got none of ``names``."""
    text = pattern.replace("*", "").strip(".")
    near = [name for name in names if text and text in name][:3]
    near = near or difflib.get_close_matches(text, names, n=3, cutoff=0.5)
    if not near:
        endings = {name.rpartition(".")[2]: name for name in names}
        close = difflib.get_close_matches(text.rpartition(".")[2], endings, n=3)
        near = [endings[ending] for ending in close]
    if near:
        return "the nearest names are " + ", ".join(map(repr, near))
    return "names look like " + ", ".join(repr(name) for name in list(names)[:4])


def list_of_strings(option: str, value: Any) -> list[str]:
    """Read an option that takes one string or several, as in a list or a numpy array."""
    given = value.tolist() if hasattr(value, "tolist") else value
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(item, str) for item in items):
        raise ValueError(f"{option}={value!r} must be a string or a list of strings")
    return list(map(str, items))
