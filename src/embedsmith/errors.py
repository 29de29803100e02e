"""The one error that users are meant to see, and what its text may hold."""

import difflib
import re
from collections.abc import Iterable

_URL = re.compile(r"(https?:/+)(?:[^\s/@]*@)?([^\s/?]*)([^\s?]*)(\?[^\s'\")]+)?")
_KEY = re.compile(r"(?<![\w-])(?=[\w-]*\d)(?=[\w-]*\w{16})[\w-]{20,}", re.ASCII)


class UserError(ValueError):
    """Bad input or settings. The message names the file, the place and the fix; no traceback is shown."""

    def __init__(self, message: str) -> None:
        super().__init__(masked_urls(message))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence suggesting the nearest known word, or nothing when none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def masked_keys(text: str) -> str:
    """`text` without the long runs of letters and digits that keys are made of."""
    return _KEY.sub("***", text)


def masked_urls(text: str) -> str:
    """`text` without the password or query of any URL, or a part of its path that looks like a key."""
    return _URL.sub(lambda url: url[1] + url[2] + masked_keys(url[3]) + "?***" * bool(url[4]), text)
