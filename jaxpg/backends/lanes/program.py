"""A traced function as a flat list of operations, which can be run in part or in other forms.

This is the only module that looks inside a jaxpr.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core
from jaxtyping import PyTree

from jaxpg.backends.lanes.operations import OPERATIONS, Kind

Slot = int

_ROUNDS_OF_RANDOM_BITS = 20


class Operation:
    """One use of a primitive. `operands` and `results` are shapes and dtypes."""

    def __init__(self, equation: core.JaxprEqn) -> None:
        self._equation = equation
        self.name, self.params = equation.primitive.name, equation.params
        self.operands: list[Any] = [variable.aval for variable in equation.invars]
        self.results: list[Any] = [variable.aval for variable in equation.outvars]

    @property
    def kind(self) -> Kind | None:
        return OPERATIONS[self.name].kind if self.name in OPERATIONS else None

    def bind(self, operands: Sequence[Any]) -> Sequence[Any]:
        """The ordinary rule: do it as JAX does."""
        primitive = self._equation.primitive
        with self._equation.ctx.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(self.params))
        return result if primitive.multiple_results else [result]

    def body(self) -> Callable[..., Sequence[Any]]:
        """What a `custom_jvp_call` computes."""
        return core.jaxpr_as_fun(self.params["call_jaxpr"])

    def work(self) -> int:
        if self.kind in (Kind.CALL, Kind.CONTROL):
            return self.params.get("length", 1) * sum(x.work() for x in self.programs())
        each = _ROUNDS_OF_RANDOM_BITS if self.kind is Kind.RANDOM else self.kind is not Kind.LAYOUT
        return each * max(getattr(x, "size", 0) for x in (*self.operands, *self.results))

    def programs(self) -> list["Program"]:
        """Those that it holds: a call's one, the branches, or a loop's test and then its body."""
        names = "call", "call_jaxpr", "jaxpr", "cond_jaxpr", "body_jaxpr"
        held = self.params.get("branches") or [self.params[x] for x in names if x in self.params]
        held = [self.params["jaxprs"].solve] if self.name == "custom_linear_solve" else held
        closed = (x if hasattr(x, "consts") else core.ClosedJaxpr(x, ()) for x in held)
        return [_flattened(x, x.out_avals) for x in closed]


Rule = Callable[[Operation, Sequence[Any]], Sequence[Any]]
# Another way to an operation's one result, from its operands. It may decline, with None.
Form = Callable[..., Any]


def rule_from(forms: Mapping[str, Form]) -> Rule:
    """Takes an operation's form if that accepts it, and otherwise the ordinary rule."""

    def rule(operation: Operation, operands: Sequence[Any]) -> Sequence[Any]:
        form = forms.get(operation.name)
        result = form(operation, *operands) if form else None
        return operation.bind(operands) if result is None else [result]

    return rule


class Rewriting(NamedTuple):
    rule: Rule
    finish: Callable[[Any], Any] = lambda value: value  # makes an array of what `rule` gives


def differentiable_as(plain: Callable[..., Any], substitute: Callable[..., Any]) -> Any:
    """`substitute`, except that derivatives go through the `plain` function that it equals."""
    function = jax.custom_jvp(substitute)
    function.defjvp(partial(jax.jvp, plain))
    return function


class Instruction(NamedTuple):
    operation: Any  # an `Operation`, unless a later pass has put something else in its place
    inputs: list[Slot]
    outputs: list[Slot]


@dataclass
class Program:
    instructions: list[Instruction]
    inputs: list[Slot]
    input_shapes: list[Any]
    outputs: list[Slot]
    literals: dict[Slot, Any]  # scalars written into the function
    captured: dict[Slot, Any]  # arrays and tracers that it closes over
    result: Any  # the pytree that it returns, as shapes and dtypes
    # It writes to refs, calls back or the like. Dropping or reordering operations would change
    # that, so such a program must not be run: its function is called as it is.
    has_effects: bool

    def needed(self, wanted: Iterable[Slot], given: Iterable[Slot] = ()) -> list[Instruction]:
        """The instructions that lead from `given` to `wanted`, in order."""
        given = set(given)
        missing, kept = set(wanted) - given, []
        for instruction in reversed(self.instructions):
            if missing.intersection(instruction.outputs):
                kept.append(instruction)
                missing.update(set(instruction.inputs) - given)
        return kept[::-1]

    def part(self, numbers: Sequence[int]) -> "Program":
        """The program for only these of its outputs."""
        outputs, likes = [self.outputs[i] for i in numbers], jax.tree.leaves(self.result)
        result = [likes[i] for i in numbers]
        return replace(self, instructions=self.needed(outputs), outputs=outputs, result=result)

    def run(self, wanted: list[Slot], given: Mapping[Slot, Any], rule: Rule) -> list[Any]:
        values = {**self.literals, **self.captured, **given}
        for operation, inputs, outputs in self.needed(wanted, given):
            results = rule(operation, [values[slot] for slot in inputs])
            values.update(zip(outputs, results, strict=True))
        return [values[slot] for slot in wanted]

    def call(self, slots: list[Slot], values: PyTree, rewriting: Rewriting) -> Any:
        given = dict(zip(slots, jax.tree.leaves(values), strict=True))
        leaves = map(rewriting.finish, self.run(self.outputs, given, rewriting.rule))
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)

    def work(self) -> int:
        """About how many array entries it computes from its inputs."""
        varying = self.downstream(self.inputs)
        operations = (x.operation for x in self.instructions if varying.intersection(x.outputs))
        return sum(operation.work() for operation in operations)

    def downstream(self, sources: Iterable[Slot]) -> set[Slot]:
        reached = set(sources)
        for instruction in self.instructions:
            if reached.intersection(instruction.inputs):
                reached.update(instruction.outputs)
        return reached


def trace(function: Callable[..., Any], *example: Any, values_only: bool = False) -> Program:
    """Trace `function`, with nested `jit` calls inlined and unused operations dropped.

    With `values_only`, calls are inlined too that are there for the sake of their derivatives.
    """
    return _flattened(*jax.make_jaxpr(function, return_shape=True)(*example), values_only)


def _flattened(closed: Any, result: Any, values_only: bool = False) -> Program:
    slots, shapes = itertools.count(), closed.in_avals
    program = Program([], [next(slots) for _ in shapes], shapes, [], {}, {}, result, False)

    def store(table: dict[Slot, Any], value: Any) -> Slot:
        table[slot := next(slots)] = value
        return slot

    def inline(closed: Any, inputs: list[Slot]) -> list[Slot]:
        jaxpr = closed.jaxpr
        captured = [store(program.captured, value) for value in closed.consts]
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], captured + inputs, strict=True))

        def read(atom: Any) -> Slot:
            is_literal = isinstance(atom, core.Literal)
            return store(program.literals, atom.val) if is_literal else names[atom]

        for equation in jaxpr.eqns:
            operands = [read(atom) for atom in equation.invars]
            if equation.primitive is core.primitives.jit_p:
                outputs = inline(equation.params["jaxpr"], operands)
            elif values_only and equation.primitive is core.primitives.custom_jvp_call_p:
                outputs = inline(equation.params["call_jaxpr"], operands)
            else:
                outputs = [next(slots) for _ in equation.outvars]
                program.instructions.append(Instruction(Operation(equation), operands, outputs))
                program.has_effects |= bool(equation.effects)
            names.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    program.outputs = inline(closed, program.inputs)
    program.instructions = program.needed(program.outputs)
    used = set(program.outputs).union(*(x.inputs for x in program.instructions))
    program.captured = {slot: value for slot, value in program.captured.items() if slot in used}
    return program


def rewritten(rewriting: Rewriting, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, rewritten unless it has effects."""

    def call(*args: Any) -> Any:
        program = trace(function, *args)
        if program.has_effects:
            return function(*args)
        return program.call(program.inputs, args, rewriting)

    return call


class Split(NamedTuple):
    early: Callable[[PyTree], PyTree]
    late: Callable[..., Any]
    result: Any  # as shapes and dtypes
    has_effects: bool  # in which case `early` only hands its argument on


def split_at_first(
    rewriting: Rewriting, function: Callable[..., Any], first: Any, *others: Any
) -> Split:
    """Split `function(first, *others)` into `late(early(first), *others)`, and rewrite `late`.

    `early` holds all that depends on `first` alone. If that is a step's randomness, it can leave
    a sequential loop, and be computed for many steps at once.
    """
    program = trace(function, first, *others)
    if program.has_effects:
        return Split(lambda first: first, function, program.result, True)
    count = len(jax.tree.leaves(first))
    first_slots, other_slots = program.inputs[:count], program.inputs[count:]
    late_slots = program.downstream(other_slots)
    early_slots = program.downstream(first_slots) - late_slots
    late_inputs = (x.inputs for x in program.instructions if late_slots.intersection(x.outputs))
    handed_over = sorted(early_slots & set(program.outputs).union(*late_inputs))

    def early(first: PyTree) -> list[Any]:
        given = dict(zip(first_slots, jax.tree.leaves(first), strict=True))
        return program.run(handed_over, given, Operation.bind)

    def late(*args: PyTree) -> Any:
        return program.call(handed_over + other_slots, args, rewriting)

    return Split(early, late, program.result, False)


class Opened(NamedTuple):
    function: Callable[..., list[Any]]  # from `tracers`, to the leaves of `result`
    tracers: list[Any]
    result: Any
    has_effects: bool


def opened(thunk: Callable[[], Any]) -> Opened:
    """`thunk` as a function of the tracers that it closes over."""
    closed, result = jax.make_jaxpr(thunk, return_shape=True)()
    traced = [i for i, value in enumerate(closed.consts) if isinstance(value, jax.core.Tracer)]

    def function(*args: Any) -> list[Any]:
        given = dict(zip(traced, args, strict=True))
        consts = [given.get(i, value) for i, value in enumerate(closed.consts)]
        return jax.core.eval_jaxpr(closed.jaxpr, consts)

    return Opened(function, [closed.consts[i] for i in traced], result, bool(closed.jaxpr.effects))


def with_derivatives_of(thunk: Callable[[], Any], known: Any) -> Any:
    """`known`, which equals `thunk()`. Only derivatives go through that."""
    function, tracers, _, _ = opened(thunk)
    leaves, structure = jax.tree.flatten(lax.stop_gradient(known))
    either = differentiable_as(lambda xs, _: function(*xs), lambda _, leaves: leaves)
    return jax.tree.unflatten(structure, either(tracers, leaves))
