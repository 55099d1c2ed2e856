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

# "auto" takes the kernels only once tests/test_gpu.py has passed on a real GPU.
_CHECKED_ON_A_GPU = False
_ASKED = "it was asked for"


class Choice(NamedTuple):
    name: str
    reason: str  # with the stages that fell back to XLA, if any did


def _why_no_kernels(requested: str, device: Any) -> str | None:
    # A step that asks for them may be lowered for a GPU from anywhere, so that is checked later.
    if requested == "auto":
        if reason := requirements.of_device(device):
            return reason
        if not _CHECKED_ON_A_GPU:
            return 'the kernels have not yet been checked on a GPU (backend="fused" tries them)'
    return requirements.of_jax()


def choose(
    requested: str, mesh: Mesh | None = None, workload: Workload | None = None
) -> tuple[Backend, Choice]:
    """The back end for the mesh's devices, or else the default one. A named one serves, or raises.

    Without a `workload` nothing is known in advance, so "auto" takes XLA.
    """
    requested, device = checks.choice("backend", requested, BACKENDS), devices.target(mesh)
    if requested == "reference":
        return reference.BACKEND, Choice("reference", _ASKED)

    from jaxpg.backends.xla import stages as xla  # so that the reference needs none of its imports

    on_xla = xla.backend(CPU if devices.is_cpu(device) and requested != "fused" else ACCELERATOR)
    if requested == "native":
        from jaxpg.backends.cpu import stages as cpu, machine
        return cpu.backend(machine.host(), on_xla), Choice("native", _ASKED)
    if requested == "xla" or (requested == "auto" and workload is None):
        return on_xla, Choice("xla", _ASKED)
    if reason := _why_no_kernels(requested, device):
        if requested == "fused":
            raise requirements.refusal(reason)
        return on_xla, Choice("xla", reason)

    from jaxpg.backends.gpu import stages  # Pallas is slow to import

    kernels = stages.kernels(on_xla)
    needed = stages.unsupported_reasons(workload) if workload else dict.fromkeys(kernels)
    unsupported = {stage: why for stage, why in needed.items() if why}
    if unsupported and requested == "fused":
        raise requirements.refusal(next(iter(unsupported.values())))
    taken: Any = {stage: kernels[stage] for stage in needed if stage not in unsupported}
    reasons = [f"{stage} runs on XLA, as {why}" for stage, why in unsupported.items()]
    if not taken:
        return on_xla, Choice("xla", "; ".join(reasons))
    served = _ASKED if requested == "fused" else "the GPU, task and policy allow it"
    reason = "; ".join([*(reasons or [served]), stages.NEVER_FUSED])
    return replace(on_xla, **taken), Choice("fused", reason)


def resolve(backend: str | Backend) -> Backend:
    """One that was already chosen, or the one of this name for the default device."""
    return backend if isinstance(backend, Backend) else choose(backend)[0]
