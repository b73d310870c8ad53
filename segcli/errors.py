"""Failures that the command line reports as one short message, without a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the user's input. The message gives what, where and the cure."""


class JobError(RuntimeError):
    """A failure that is not the input's fault, such as a full disk."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that is spelled most like `word`."""
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word, choice).ratio())


def first_line(error: BaseException, limit: int = 200) -> str:
    """What another library's error says, cut to fit inside a message of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:limit]
