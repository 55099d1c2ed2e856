"""Writing that cannot lose what was there, and finding out early whether it will work."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def replace_whole(path: Path, content: bytes) -> None:
    """`path` keeps its old content until all the new is on the disk."""
    draft = path.with_suffix(".tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def trial_folder(folder: Path) -> Iterator[Path]:
    """A scratch folder inside `folder`, to try a write in. Nothing of either is left behind."""
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield Path(scratch)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        raise OSError(f"cannot write in {folder}: {cause}") from error
    finally:
        for path in missing:
            with suppress(OSError):
                path.rmdir()


def check_writable(path: Path) -> None:
    """Raise unless a file can be written at `path`."""
    with trial_folder(path.parent) as scratch:
        (scratch / path.name).write_bytes(b"trial")
    if path.exists() and (path.is_dir() or not os.access(path, os.W_OK)):
        raise OSError(f"cannot write {path}: it is a folder, or is read-only")
