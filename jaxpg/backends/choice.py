"""The one place that chooses a back end, stage by stage, and says why."""

from typing import Any, NamedTuple

from jax.sharding import Mesh

from jaxpg import checks
from jaxpg.backends import devices, reference
from jaxpg.backends.gpu import requirements
from jaxpg.backends.interface import Backend, Workload
from jaxpg.backends.xla.tuning import ACCELERATOR, CPU
from jaxpg.options import BACKENDS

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


def _fused(
    is_named: bool, device: Any, on_xla: Backend, workload: Workload | None
) -> tuple[Backend, Choice]:
    # On a CPU, a step that names them may still be lowered for a GPU. It fails only if it is run.
    is_for_elsewhere = is_named and devices.is_cpu(device)
    reason = (None if is_for_elsewhere else requirements.of_device(device)) or requirements.of_jax()
    if reason and is_named:
        raise requirements.refusal(reason)
    if reason or not (is_named or workload):
        return on_xla, Choice("xla", reason or "there is no workload to check the kernels on")

    from jaxpg.backends.gpu import check, stages  # Pallas is slow to import

    if workload is None:
        return stages.backend(on_xla, None), Choice("fused", _ASKED)
    needed = stages.unsupported_reasons(workload)
    backend, fallbacks = stages.backend(on_xla, needed), _fallbacks(needed)
    if is_named:
        if reason := needed[stages.ROLLOUT]:
            raise requirements.refusal(f"{stages.ROLLOUT} has no kernel, as {reason}")
        return backend, Choice("fused", "; ".join([_ASKED, *fallbacks]))
    if all(needed.values()):
        return on_xla, Choice("xla", "; ".join(fallbacks))
    if reason := check.failure(device, backend, workload, needed):
        return on_xla, Choice("xla", f"the kernels did not pass their check: {reason}")
    return backend, Choice("fused", "; ".join(["the kernels passed their check", *fallbacks]))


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
