"""Keeps compiled programs between commands, in a folder that stays small and mends itself."""

import os
import re
from contextlib import suppress
from pathlib import Path

_MOST_BYTES = 256 * 2**20
_FOLDER = "JAX_COMPILATION_CACHE_DIR"

# How JAX's warnings about an entry begin. It goes on without the entry.
FAILURE = r"Error (reading|writing) persistent compilation cache entry for '(\w+)'"


def use() -> None:
    """Call this before JAX is imported, which is when it reads these variables."""
    own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxpg"
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    # A folder that the user chose may hold other programs' entries, which are not ours to drop.
    if os.environ.setdefault(_FOLDER, str(own)) == str(own):
        _drop_least_recently_used(own)


def _drop_least_recently_used(folder: Path) -> None:
    # JAX's own limit reads every entry's age at every write, and fails on a torn entry.
    with suppress(OSError):  # another command may be doing the same
        entries = {path: path.stat() for path in folder.glob("*-cache")}
        total = 0
        for path in sorted(entries, key=lambda path: entries[path].st_atime, reverse=True):
            total += entries[path].st_size
            if total > _MOST_BYTES:
                path.unlink()


def mend(warning: str) -> bool:
    """Delete any entry that `warning` is about, since JAX never replaces one. True if that is all.

    A warning names the function, and not the entry, so all of that function's entries go.
    """
    if not (failure := re.match(FAILURE, warning)):
        return False
    with suppress(OSError):
        for path in Path(os.environ[_FOLDER]).glob(f"{failure[2]}-*-cache"):
            path.unlink()
        return failure[1] == "reading"
    return False
