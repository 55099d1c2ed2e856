"""`jaxpg export`."""

from importlib.util import find_spec

from jaxpg.cli import output, process, reopening
from jaxpg.cli.arguments import Json, OnnxPath, RunPath
from jaxpg.cli.reopening import OwnCode
from jaxpg.runs import files
from jaxpg.runs.directory import RunDirectory


def export(
    directory: RunPath,
    /,
    *,
    out: OnnxPath = None,
    overwrite: bool = False,
    json: Json = False,
    code: OwnCode | None = None,
) -> None:
    """Write a saved policy's greedy action as an ONNX model.

    Args:
        out: The file to write. Default: policy.onnx in the run's directory.
        overwrite: Replace that file if it exists.
    """
    run = RunDirectory(directory)
    run.read_record()
    files.check_writable(out := out or run.path / "policy.onnx")
    if out.exists() and not overwrite:
        raise FileExistsError(f"{out} exists: choose another --out, or pass --overwrite")
    if not find_spec("jax2onnx"):
        raise ValueError('export needs its extra: pip install "jaxpg[onnx]"')
    process.use_only_the_cpu()  # which the model is compared with, at full precision
    algo, state = reopening.to_play(run, code, backend="reference")

    from jaxpg.runs import exporting

    model = exporting.to_onnx(algo, state)
    files.replace_whole(out, model.content)
    if json:
        ports = {"inputs": model.inputs, "outputs": model.outputs}
        output.print_json({"out": out, "updates": int(state.updates)} | ports)
        return
    print(f"Wrote {out}, the policy at update {state.updates}.")
    for side, ports in ("input", model.inputs), ("output", model.outputs):
        for name, port in ports.items():
            print(f"  {side:<7}{name}: {port['dtype']}[{', '.join(map(str, port['shape']))}]")
