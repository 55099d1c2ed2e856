"""The one place that chooses a back end, stage by stage, and says why."""

from dataclasses import replace
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxpg import checks
from jaxpg.backends import devices, reference
from jaxpg.backends.gpu import requirements
from jaxpg.backends.interface import Backend, Workload
from jaxpg.backends.xla.tuning import ACCELERATOR, CPU
from jaxpg.options import BACKENDS

# "auto" takes the GPU kernels only once tests/test_gpu.py has passed on a real GPU.
_CHECKED_ON_A_GPU = False
_ASKED = "it was asked for"


class Choice(NamedTuple):
    name: str
    reason: str  # with the stages that fell back to XLA, if any did


def _fallbacks(reasons: dict[str, str | None]) -> list[str]:
    return [f"{stage} runs on XLA, as {why}" for stage, why in reasons.items() if why]


def _native(
    is_named: bool, device: Any, on_xla: Backend, workload: Workload | None
) -> tuple[Backend, Choice]:
    from jaxpg.backends.cpu import machine, stages  # LLVM is slow to import

    if not devices.is_cpu(device) or (host := machine.host()) is None:
        reason = "the native kernels need an x86-64 CPU with AVX2, under Linux"
        if is_named:
            raise stages.refusal(reason)
        return on_xla, Choice("xla", reason)
    needed = stages.unsupported_reasons(host, workload) if workload else {}
    if needed and all(needed.values()):
        if is_named:
            raise stages.refusal("; ".join(_fallbacks(needed)))
        return on_xla, Choice("xla", "; ".join(_fallbacks(needed)))
    served = _ASKED if is_named else "the CPU, task and networks allow it"
    backend = stages.backend(host, on_xla, insists=is_named and workload is None)
    return backend, Choice("native", "; ".join(_fallbacks(needed)) or served)


def _why_not_fused(is_named: bool, device: Any) -> str | None:
    # A step that asks for them may be lowered for a GPU from anywhere, so that is checked later.
    if not is_named:
        if reason := requirements.of_device(device):
            return reason
        if not _CHECKED_ON_A_GPU:
            return 'the kernels have not yet been checked on a GPU (backend="fused" tries them)'
    return requirements.of_jax()


def _fused(
    is_named: bool, device: Any, on_xla: Backend, workload: Workload | None
) -> tuple[Backend, Choice]:
    if workload is None and not is_named:  # they cannot step back once they are called
        return on_xla, Choice("xla", "nothing is known in advance")
    if reason := _why_not_fused(is_named, device):
        if is_named:
            raise requirements.refusal(reason)
        return on_xla, Choice("xla", reason)

    from jaxpg.backends.gpu import stages  # Pallas is slow to import

    kernels = stages.kernels(on_xla)
    needed = stages.unsupported_reasons(workload) if workload else dict.fromkeys(kernels)
    if is_named and (reason := next(filter(None, needed.values()), None)):
        raise requirements.refusal(reason)
    taken: Any = {stage: kernels[stage] for stage, why in needed.items() if not why}
    if not taken:
        return on_xla, Choice("xla", "; ".join(_fallbacks(needed)))
    served = _ASKED if is_named else "the GPU, task and policy allow it"
    reason = "; ".join([*(_fallbacks(needed) or [served]), stages.NEVER_FUSED])
    return replace(on_xla, **taken), Choice("fused", reason)


def choose(
    requested: str, mesh: Mesh | None = None, workload: Workload | None = None
) -> tuple[Backend, Choice]:
    """For the mesh's devices, or else the default one. A named back end serves, or raises."""
    requested, device = checks.choice("backend", requested, BACKENDS), devices.target(mesh)
    if requested == "reference":
        return reference.BACKEND, Choice("reference", _ASKED)

    from jaxpg.backends.xla import stages as xla  # so that the reference needs none of its imports

    for_cpu = devices.is_cpu(device) and requested != "fused"
    on_xla = xla.backend(CPU if for_cpu else ACCELERATOR)
    if requested == "xla":
        return on_xla, Choice("xla", _ASKED)
    kernels = _native if for_cpu or requested == "native" else _fused
    return kernels(requested != "auto", device, on_xla, workload)


def resolve(backend: str | Backend) -> Backend:
    """One that was already chosen, or the one of this name for the default device."""
    return backend if isinstance(backend, Backend) else choose(backend)[0]
