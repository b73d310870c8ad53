"""What a check has to say."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from segcli.errors import UserError


@dataclass
class Notes:
    guesses: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Each of these stops training."""

    def extend(self, other: "Notes") -> None:
        self.guesses += other.guesses
        self.warnings += other.warnings
        self.problems += other.problems

    def raise_problems(self, most: int | None = None) -> None:
        problems = list(dict.fromkeys(self.problems))
        if len(problems) == 1:
            raise UserError(problems[0])
        if problems:
            lines = problems[:most]
            if len(lines) < len(problems):
                lines.append(f"and {len(problems) - len(lines)} more, which `segcli check` lists.")
            raise UserError(f"{len(problems)} problems in the data:\n  " + "\n  ".join(lines))


def some(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "es" if noun[-1] in "sx" else "s")
