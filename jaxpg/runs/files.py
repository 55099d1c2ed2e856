"""Bounded reads, writes that cannot lose what was there, and early checks that they will work."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


def read_at_most(path: Path, megabytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(megabytes * 10**6 + 1)
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from error
    if len(content) > megabytes * 10**6:
        raise ValueError(f"{path} is larger than the limit of {megabytes} MB")
    return content


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in any error from making sense of it."""
    try:
        yield
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"cannot read {path}: {cause}") from error


def replace_whole(path: Path, content: bytes) -> None:
    """`path` keeps its old content until all the new is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The sole right to write in `folder`. The system gives it up if the process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise BlockingIOError(f"another process is writing to {folder}") from None
    with lock:
        yield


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


def check_can_write_in(folder: Path) -> None:
    with trial_folder(folder):
        pass


def check_writable(path: Path) -> None:
    """Raise unless a file can be written at `path`."""
    with trial_folder(path.parent) as scratch:
        (scratch / path.name).write_bytes(b"trial")
    if path.exists() and (path.is_dir() or not os.access(path, os.W_OK)):
        raise OSError(f"cannot write {path}: it is a folder, or is read-only")
