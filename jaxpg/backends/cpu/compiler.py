"""Compiles modules with LLVM, and registers their kernels with XLA."""

import ctypes
import hashlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import jax
from llvmlite import binding

from jaxpg.backends import devices
from jaxpg.backends.cpu import threads
from jaxpg.backends.cpu.machine import Machine, host

HANDLER = "@handler"

_lock, _background = threading.Lock(), ThreadPoolExecutor(1, "jaxpg-compiler")
_started: dict[str, Future[None]] = {}
_is_dry_run = ContextVar("is_dry_run", default=False)


@cache
def _target(machine: Machine) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, machine.features, opt=2, jit=True)


def _optimize(module: Any, target: Any, vectorize: bool) -> None:
    options = binding.create_pipeline_tuning_options(2)
    options.loop_unrolling = options.slp_vectorization = False
    builder = binding.create_pass_builder(target, options)
    if vectorize:
        passes = builder.getModulePassManager()
    else:  # it is already in vectors and blocks, so most passes would only take time
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
    passes.run(module, builder)


def object_code(machine: Machine, source: str, vectorize: bool = False) -> bytes:
    target = _target(machine)
    with binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(target.target_data)
        module.verify()
        _optimize(module, target, vectorize)
        return target.emit_object(module)


@cache
def _engine() -> Any:
    """It holds every kernel for good, since a compiled program may call one at any time."""
    machine = host()
    assert machine is not None
    runtime = object_code(machine, threads.source(machine, devices.usable_cores()))
    own_target = _target.__wrapped__(machine)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), own_target)
    engine.add_object_file(binding.ObjectFileRef.from_data(runtime))
    return engine


class Module:
    """A kernel's source. With `vectorize`, its loops are scalar, and left to LLVM."""

    def __init__(self, machine: Machine, source: str, vectorize: bool) -> None:
        # The name follows from the code, so JAX's compilation cache can serve its callers.
        self.name = "jaxpg_" + hashlib.sha256(f"{machine}{source}".encode()).hexdigest()[:32]
        self.compile = partial(
            object_code, machine, source.replace(HANDLER, f"@{self.name}"), vectorize
        )

    def _register(self) -> None:
        engine = _engine()
        engine.add_object_file(binding.ObjectFileRef.from_data(self.compile()))
        engine.finalize_object()
        handler = ctypes.c_void_p(engine.get_function_address(self.name))
        jax.ffi.register_ffi_target(self.name, jax.ffi.pycapsule(handler), platform="cpu")

    def _registered(self) -> Future[None]:
        with _lock:
            if self.name not in _started:
                _started[self.name] = _background.submit(self._register)
        return _started[self.name]

    def start(self) -> None:
        """Compile beside the tracing that is still to come, after those that started earlier."""
        if not _is_dry_run.get():
            self._registered()

    def wait(self) -> None:
        self._registered().result()


@contextmanager
def dry_run() -> Iterator[None]:
    """Kernels that are written in here are not compiled unless they come to run."""
    before = _is_dry_run.set(True)
    try:
        yield
    finally:
        _is_dry_run.reset(before)
