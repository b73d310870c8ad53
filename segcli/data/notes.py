"""What a check has to say."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from segcli.errors import UserError
from segcli.wording import counted, some


def named(names: Collection[str], noun: str = "image") -> str:
    return f"{counted(len(names), noun)} ({some(names, 3)})"


@dataclass(kw_only=True)
class Notes:
    guesses: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Each of these stops training."""

    def guess(self, text: str) -> None:
        self.guesses.append(text)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """An error in the block becomes a problem, so that all are named at once."""
        try:
            yield
        except UserError as error:
            self.problems.append(str(error))

    def extend(self, other: "Notes") -> None:
        self.guesses += other.guesses
        self.warnings += other.warnings
        self.problems += other.problems

    def doubt(self, text: str, answers: dict[str, str]) -> None:
        """Stops the run, with the setting for each answer: `{"if it is unlabelled": "data.ignore=0"}`."""
        choices = "; ".join(f"{case}, set {setting}" for case, setting in answers.items())
        self.problems.append(f"{text} {choices[0].upper()}{choices[1:]}.")

    def raise_problems(self, limit: int | None = None) -> None:
        problems = list(dict.fromkeys(self.problems))
        if len(problems) == 1:
            raise UserError(problems[0])
        if problems:
            lines = problems[:limit]
            if len(lines) < len(problems):
                lines.append(f"and {len(problems) - len(lines)} more, which `segcli check` lists.")
            raise UserError(f"{len(problems)} problems in the data:\n  " + "\n  ".join(lines))
