"""The one error that users are meant to see."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input or settings. The message names the file, the place and the fix; no traceback is shown."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence suggesting the nearest known word, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
