"""What a reader has found wrong with a run's files."""

from __future__ import annotations

from shardscope.core.messages import count_of


class Damage:
    """A torn last record is not damage: it may still be growing."""

    def __init__(self) -> None:
        self.findings: dict[str, bool] = {}
        """Each in words, and whether something may have been lost by it."""

    def add(self, text: str, *, is_loss: bool = True) -> None:
        self.findings[text] = is_loss

    def skip_record(self, name: str, offset: int, reason: object, *, is_loss: bool = True) -> None:
        self.add(f"the record at byte {offset:,} of {name} is skipped: {reason}", is_loss=is_loss)

    @property
    def has_losses(self) -> bool:
        return any(self.findings.values())

    def describe(self) -> str:
        """One line, which begins with a loss if there is one."""
        first = max(self.findings, key=self.findings.__getitem__)
        others = len(self.findings) - 1
        return first + (f" (and {count_of(others, 'more finding')})" if others else "")

    def __bool__(self) -> bool:
        return bool(self.findings)
