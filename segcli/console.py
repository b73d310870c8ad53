"""Terminal output: results on stdout, progress and warnings on stderr, users' text never as markup."""

import errno
import json
import os
import re
import sys
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.text import Text


class _Expendable:
    """A stream whose failure does not end the job: a closed terminal, or a `tee` that Ctrl-C has ended."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):
                # Or Python would fail on the unwritten text as it exits, and change the exit status.
                with suppress(OSError), open(os.devnull, "w") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self._stream.fileno())

    def flush(self) -> None:
        """`write` has done so."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Messages(Console):
    @property  # type: ignore[misc]
    def file(self) -> Any:
        return _Expendable(super().file)


stdout = Console(markup=False, highlight=False, emoji=False)
stderr = _Messages(markup=False, highlight=False, emoji=False, stderr=True)

PLAIN_LINE_SECONDS = 10.0
_COMMAND = re.compile(r"(?<!`)segcli (train|check|eval|tune|suggest|audit|predict|export) ")
_LABEL = re.compile(r" *\w+ {2,}| +|- |warning: |error: ")
_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal or that cannot be encoded."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def starting() -> None:
    """Importing torch takes seconds, in which a silent terminal looks hung."""
    if stderr.is_terminal and "torch" not in sys.modules:
        stderr.print("Loading PyTorch…", style="dim")


def note(text: str) -> None:
    _print(stderr, text)


def warn(text: str) -> None:
    if _json is not None:
        _json.warnings.append(text)
    _print(stderr, text, "warning: ", "yellow")


def error(text: str) -> None:
    _print(stderr, text, "error: ", "bold red")


def result(text: str) -> None:
    _print(stdout, text)


@dataclass
class _Document:
    fields: dict[str, Any] | list[dict[str, Any]] | None = None
    warnings: list[str] = field(default_factory=list)


_json: _Document | None = None


def start_json() -> None:
    """From here on, warnings and the result are kept for the one document that `finish_json` prints."""
    global _json
    _json = _Document()


def json_result(fields: dict[str, Any] | list[dict[str, Any]]) -> None:
    if _json is not None:
        _json.fields = fields


def finish_json(problems: Sequence[str] = ()) -> None:
    """Prints the result, if there is one or a problem. The result's own `problems` are the more exact."""
    global _json
    document, _json = _json, None
    if document is None or (document.fields is None and not problems):
        return
    fields = document.fields
    if problems:
        own = fields if isinstance(fields, dict) else {}
        fields = own | {"problems": own.get("problems") or list(problems)}
    for each in fields if isinstance(fields, list) else [fields or {}]:
        each["warnings"] = list(dict.fromkeys([*each.get("warnings", ()), *document.warnings]))
    print(json.dumps(fields, indent=2), flush=True)


def _print(console: Console, text: str, label: str = "", style: str = "") -> None:
    text = label + printable(text)
    if console.is_terminal:
        text = "\n".join(wrapped(line, console.width) for line in text.split("\n"))
    styled = Text(text)
    styled.stylize(style, 0, len(label))
    console.print(styled, soft_wrap=True)


def wrapped(line: str, width: int) -> str:
    """Broken between words, so that paths stay whole. A command stays on one line, to be copied."""
    if len(line) <= width or _COMMAND.search(line):
        return line
    label = _LABEL.match(line)
    indent = " " * (label.end() if label else 0)
    return textwrap.fill(
        line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class Bar:
    """Progress through `total` units: a live bar on a terminal, else a plain line now and then."""

    def __init__(self, label: str, total: float, live: Progress | None) -> None:
        self._label, self._total, self._live = label, total, live
        self._done = 0.0
        self._started = self._printed = time.monotonic()
        if live is not None:
            self._task = live.add_task(printable(label), total=total, detail="")

    def advance(self, amount: float = 1) -> None:
        self.update(self._done + amount)

    def rename(self, label: str) -> None:
        """Prints nothing itself, so a signal handler may call it."""
        self._label = label
        if self._live is not None:
            self._live.update(self._task, description=printable(label))

    def update(self, done: float, detail: str = "", seconds_left: float | None = None) -> None:
        self._done, now = done, time.monotonic()
        if seconds_left is None and done > 0:
            seconds_left = (now - self._started) * max(self._total - done, 0) / done
        if seconds_left is not None:
            detail = f"{detail}  {duration(seconds_left)} left".lstrip()
        if self._live is not None:
            self._live.update(self._task, completed=done, detail=printable(detail))
        elif now - self._printed >= PLAIN_LINE_SECONDS:
            self._printed = now
            note(f"{self._label} {done / max(self._total, 1):4.0%}  {detail}")


_live: Progress | None = None


@contextmanager
def progress(label: str, total: float) -> Iterator[Bar]:
    """Show progress on stderr. A nested call adds a row to the display that is already there."""
    global _live
    if not stderr.is_terminal or stderr.is_dumb_terminal:
        yield Bar(label, total, None)
    elif _live is not None:
        try:
            yield Bar(label, total, _live)
        finally:
            _live.remove_task(_live.task_ids[-1])
    else:
        columns = (
            TextColumn("{task.description}", markup=False),
            # Short of the edge, or the terminal's ^C would wrap the line and leave a stale bar behind.
            BarColumn(bar_width=min(max(stderr.width - 70, 4), 40)),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
        )
        _live = Progress(
            *columns, console=stderr, transient=True, refresh_per_second=4, redirect_stdout=False
        )
        try:
            with _live:
                yield Bar(label, total, _live)
        finally:
            _live = None
