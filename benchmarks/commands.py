"""Runs jaxpg's commands as whole processes, in a folder and with a cache of their own."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jaxpg.bench.timing import timed

# A process inherits its parent's peak memory, so a small one stands in between.
_PEAK_KILOBYTES = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=sys.stderr)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Sandbox:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._variables = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
            "PYTHONDONTWRITEBYTECODE": "",
        }

    def _python(self, *words: Any) -> str:
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(
            command, cwd=self.folder, env=self._variables, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{command} failed: {done.stderr}")
        return done.stdout

    def jaxpg_seconds(self, *words: Any, cold: bool = False) -> float:
        if cold:
            shutil.rmtree(self.folder / "cache", ignore_errors=True)
        return timed(lambda: self._python("-m", "jaxpg", *words))[0]

    def jaxpg_peak_bytes(self, *words: Any) -> int:
        return 1024 * int(self._python("-c", _PEAK_KILOBYTES, "-m", "jaxpg", *words))

    def import_seconds(self) -> float:
        return timed(lambda: self._python("-c", "import gymnax, flax, optax"))[0]


@contextmanager
def sandbox() -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory() as folder:
        yield Sandbox(Path(folder))
