import gc
import json
import os
from functools import partial
from importlib.util import find_spec

import jax
import pytest
from hypothesis import settings

from jaxpg.backends.cpu import machine
from jaxpg.cli import main

# Before gymnax is imported, since that starts the backend.
jax.config.update("jax_num_cpu_devices", 4)
# The commands would otherwise have every test's programs cached in the user's home.
os.environ["JAX_COMPILATION_CACHE_DIR"] = ""
# XLA's older CPU emitters compile in a third of the time. CI's own commands use the newer ones.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
    " --xla_cpu_parallel_codegen_split_count=1",  # the tests' workers already fill the cores
)
# Much of the tests' time is tracing, which these two shorten.
gc.set_threshold(200_000)
jax.config.update("jax_traceback_in_locations_limit", 0)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def with_a_large_frame(function):
    return function()


# CPython maps and unmaps memory whenever its stack crosses a 16 kB edge, as tracing does all the
# time. A frame of this size gets a block of 2 MB, and leaves half of it for those that it calls.
with_a_large_frame.__code__ = with_a_large_frame.__code__.replace(co_stacksize=2**17)


def pytest_runtest_setup(item):
    item.runtest = partial(with_a_large_frame, item.runtest)
    # LLVM's optimiser is wasted on a CPU's tiny batches. XLA's own passes still run.
    is_for_a_gpu = jax.default_backend() == "gpu" or item.get_closest_marker("cards")
    jax.config.update("jax_disable_most_optimizations", not is_for_a_gpu)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not is_for_a_gpu)  # for child processes
    needs_gpu = item.get_closest_marker("gpu")
    if needs_gpu and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("native") and machine.host() is None:
        pytest.skip("the native kernels do not run on this platform")
    if item.get_closest_marker("kernels") and jax.__version_info__ < (0, 11):
        pytest.skip("the kernels need JAX 0.11")
    if item.get_closest_marker("onnx") and not find_spec("jax2onnx"):
        pytest.skip("needs the onnx extra")
    if item.get_closest_marker("cards") and not find_spec("jax_cuda13_plugin"):
        pytest.skip("needs JAX's CUDA plugin")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and gives its status, standard output and error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda *words: (main([str(word) for word in words]), *capsys.readouterr())


@pytest.fixture
def result(run):
    def parse(*words):
        status, out, err = run(*words, "--json")
        assert status == 0, err
        return json.loads(out)

    return parse


@pytest.fixture
def emulator():
    """While it is in use, the GPU kernels run on the CPU."""
    if jax.default_backend() != "cpu":
        pytest.skip("the real kernels run here")
    import emulator

    emulator.launched.clear()
    emulator.emulating(True)
    yield emulator
    emulator.emulating(False)
