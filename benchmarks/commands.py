"""Runs jaxpg's commands as whole processes, in a folder and with a cache of their own."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple


class Finished(NamedTuple):
    seconds: float
    peak_bytes: int


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._variables = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
            "PYTHONDONTWRITEBYTECODE": "",
        }

    def python(self, *words: Any) -> Finished:
        command, start = [sys.executable, *map(str, words)], time.perf_counter()
        with tempfile.TemporaryFile() as log:
            streams = {"stdout": log, "stderr": log}
            process = subprocess.Popen(command, cwd=self.folder, env=self._variables, **streams)
            _, process.returncode, usage = os.wait4(process.pid, 0)
            if process.returncode:
                log.seek(0)
                raise RuntimeError(f"{command} failed: {log.read().decode()}")
        return Finished(time.perf_counter() - start, usage.ru_maxrss * 1024)

    def jaxpg(self, *words: Any, cold: bool = False) -> Finished:
        if cold:
            shutil.rmtree(self.folder / "cache", ignore_errors=True)
        return self.python("-m", "jaxpg", *words)

    def import_seconds(self) -> float:
        return self.python("-c", "import gymnax, flax, optax").seconds


@contextmanager
def sandbox() -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory() as folder:
        yield Sandbox(Path(folder))
