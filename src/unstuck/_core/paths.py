"""Makes the path of an object, such as `dataset.cache['key'].rng`, fit to be shown."""

from __future__ import annotations

import re

# A walk cuts a key's repr off after 40 characters, so the closing quote may be missing.
# It puts `=` before a key that is not text, which would otherwise pass for a position.
_KEY = re.compile(r"""\[(?:(?=b?['"])(?:b?(['"])(?:\\.|(?!\1).){0,38}\1|.{40})|=[^]]*)\]""")


def without_keys(text: str) -> str:
    """A dict's key may be a token or a person's name. Positions in a list stay."""
    return _KEY.sub("[...]", text)
