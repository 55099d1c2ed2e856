"""Operations that hold programs: branches, loops, solvers, and calls of other kernels."""

from collections.abc import Callable, Sequence

import jax

from jaxpg.backends.cpu import arrays, elementwise, layouts
from jaxpg.backends.cpu.arrays import Array, Like, Place, Stored
from jaxpg.backends.cpu.code import Code, Pointer
from jaxpg.backends.cpu.ffi import Frame
from jaxpg.backends.cpu.vectors import LONG, Vector
from jaxpg.backends.lanes.operations import UnsupportedError
from jaxpg.backends.lanes.program import Operation, Program

Call = Callable[[Program, Sequence[Array]], list[Array]]  # translates a program that one holds


def _choose(index: Array, cases: Sequence[Array]) -> Array:
    def recipe(place: Place) -> Vector:
        return elementwise.FUNCTIONS["select_n"](index[()], *(x[place] for x in cases))

    return Array(index.code, cases[0], recipe, [index, *cases], len(cases))


def _cond(call: Call, code: Code, operation: Operation, operands: list[Array]) -> list[Array]:
    if operation.params.get("branches_platforms"):
        raise UnsupportedError("a branch on the platform")
    index, *others = operands
    if index.varies:  # then every branch runs, as under `vmap`
        branches = [call(program, others) for program in operation.programs()]
        return [_choose(index, cases) for cases in zip(*branches, strict=True)]
    results = [Stored(code, like, varies=True) for like in operation.results]
    for number, program in enumerate(operation.programs()):
        with code.when(index[()] == number):
            # Seen from in here, so that the work on them is not moved in front of the branch.
            inside = [x.view() if isinstance(x, Stored) else x for x in others]
            for result, value in zip(results, call(program, inside), strict=True):
                result.assign(value)
    return list(results)


def _while(call: Call, code: Code, operation: Operation, operands: list[Array]) -> list[Array]:
    """It goes on while any lane does, and the others keep what they have."""
    test, body = operation.programs()
    first = operation.params["cond_nconsts"]
    second = first + operation.params["body_nconsts"]
    carry = [x.copied(varies=True) for x in operands[second:]]
    with code.loop() as leave_unless:
        now = [x.view().shared() for x in carry]
        (goes_on,) = call(test, [*operands[:first], *now])
        leave_unless(goes_on[()].across_lanes("or"))
        later = call(body, [*operands[first:second], *now])
        arrays.overwrite(carry, [_choose(goes_on, pair) for pair in zip(now, later, strict=True)])
    return list(carry)


def _scan(call: Call, code: Code, operation: Operation, operands: list[Array]) -> list[Array]:
    (body,), length = operation.programs(), operation.params["length"]
    # What is scanned over, or stacked, has one axis more than it has in the body.
    inputs = zip(operands, body.input_shapes, strict=True)
    whole = sum(x.shape == like.shape for x, like in inputs)
    outputs = zip(operation.results, jax.tree.leaves(body.result), strict=True)
    carried = sum(x.shape == like.shape for x, like in outputs)
    carry = [x.copied(varies=True) for x in operands[whole - carried : whole]]
    stacks = [Stored(code, like, varies=True) for like in operation.results[carried:]]
    for count in code.range(length):
        time = length - 1 - count if operation.params["reverse"] else count
        rows = [layouts.row(x, time) for x in operands[whole:]]
        results = call(body, [*operands[: whole - carried], *(x.view() for x in carry), *rows])
        for stack, row in zip(stacks, results[carried:], strict=True):
            memory = stack.memory.at(time, row.size * code.lanes)
            Stored(code, Like(row.shape, row.dtype), True, memory).assign(row)
        arrays.overwrite(carry, results[:carried])
    return [x.view() for x in (*carry, *stacks)]


def _solve(call: Call, code: Code, operation: Operation, operands: list[Array]) -> list[Array]:
    """Of the four functions that it holds, three serve only its derivatives."""
    counts = operation.params["const_lengths"]
    own = operands[counts.matvec + counts.vecmat :][: counts.solve]
    return call(operation.programs()[0], [*own, *operands[sum(counts) :]])


def _kernel(call: Call, code: Code, operation: Operation, operands: list[Array]) -> list[Array]:
    if code.lanes > 1 or operation.results[0].shape[0] > 1:
        raise UnsupportedError("a kernel for each sample")
    kernel = operation.params["kernel"]
    kernel.module.start()  # so that it is there when this one is linked
    with code.inside(arrays.innermost(*operands)):
        results = [Stored(code, like, varies=False) for like in operation.results]
        given, wanted = ([x.stored().memory for x in side] for side in (operands, results))
        frame = Frame(Pointer(code, "%frame")).nested(given, wanted)
        error = code.call(f"@{kernel.name}", LONG, 1, frame)
        code.return_if(error != 0, error)
        code.work += kernel.work * code.scope.runs
    return list(results)


RULES: dict[str, Callable[..., list[Array]]] = {
    "cond": _cond,
    "custom_linear_solve": _solve,
    "scan": _scan,
    "while": _while,
    "jaxpg_native": _kernel,
}
