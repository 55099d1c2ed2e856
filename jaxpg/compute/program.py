"""A traced function as a flat list of operations, which can be run in part or by other rules."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.extend import core

Slot = int
Rule = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]


class Operation(NamedTuple):
    equation: core.JaxprEqn
    inputs: list[Slot]
    outputs: list[Slot]


def bind(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """The ordinary rule: do what the equation says."""
    primitive = equation.primitive
    with equation.ctx.manager:
        result = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


@dataclass
class Program:
    operations: list[Operation]
    inputs: list[Slot]
    outputs: list[Slot]
    literals: dict[Slot, Any]  # scalars written into the function
    captured: dict[Slot, Any]  # arrays and tracers that it closes over
    result: Any  # the pytree that it returns, as shapes and dtypes
    # It writes to refs, calls back or the like. Dropping or reordering operations would change
    # that, so such a program must not be run: its function is called as it is.
    has_effects: bool

    def needed(self, wanted: Iterable[Slot], given: Iterable[Slot] = ()) -> list[Operation]:
        """The operations that lead from `given` to `wanted`, in order."""
        given = set(given)
        missing, kept = set(wanted) - given, []
        for operation in reversed(self.operations):
            if missing.intersection(operation.outputs):
                kept.append(operation)
                missing.update(set(operation.inputs) - given)
        return kept[::-1]

    def run(self, wanted: list[Slot], given: Mapping[Slot, Any], rule: Rule = bind) -> list[Any]:
        values = {**self.literals, **self.captured, **given}
        for equation, inputs, outputs in self.needed(wanted, given):
            results = rule(equation, [values[slot] for slot in inputs])
            values.update(zip(outputs, results, strict=True))
        return [values[slot] for slot in wanted]

    def call(self, given: Mapping[Slot, Any], rule: Rule = bind) -> Any:
        leaves = self.run(self.outputs, given, rule)
        return jax.tree.unflatten(jax.tree.structure(self.result), leaves)

    def downstream(self, sources: Iterable[Slot]) -> set[Slot]:
        reached = set(sources)
        for operation in self.operations:
            if reached.intersection(operation.inputs):
                reached.update(operation.outputs)
        return reached


def trace(function: Callable[..., Any], *example: Any) -> Program:
    """Trace `function`, with nested `jit` calls inlined and unused operations dropped."""
    closed, result = jax.make_jaxpr(function, return_shape=True)(*example)
    slots = itertools.count()
    program = Program([], [next(slots) for _ in closed.in_avals], [], {}, {}, result, False)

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
            else:
                outputs = [next(slots) for _ in equation.outvars]
                program.operations.append(Operation(equation, operands, outputs))
                program.has_effects |= bool(equation.effects)
            names.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    program.outputs = inline(closed, program.inputs)
    program.operations = program.needed(program.outputs)
    used = set(program.outputs).union(*(operation.inputs for operation in program.operations))
    program.captured = {slot: value for slot, value in program.captured.items() if slot in used}
    return program


def call_with(rule: Rule, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with each of its operations done by `rule` unless it has effects."""
    program = trace(function, *args)
    if program.has_effects:
        return function(*args)
    return program.call(dict(zip(program.inputs, jax.tree.leaves(args), strict=True)), rule)


class Split(NamedTuple):
    draw: Callable[[jax.Array], list[Any]]
    finish: Callable[..., Any]
    has_effects: bool  # in which case `draw` only hands the key on


def split_at_key(function: Callable[..., Any], key: Any, *example: Any) -> Split:
    """Split `function(key, *args)` into `draw(key)` and `finish(draws, *args)`.

    `draw` holds all that depends on the key and not on `args`. It can leave a sequential loop,
    and be computed for many steps at once.
    """
    program = trace(function, key, *example)
    if program.has_effects:
        return Split(lambda key: [key], lambda drawn, *args: function(*drawn, *args), True)
    key_slot, *argument_slots = program.inputs
    late = program.downstream(argument_slots)
    early = program.downstream([key_slot]) - late
    late_inputs = (op.inputs for op in program.operations if late.intersection(op.outputs))
    draws = sorted(early & set(program.outputs).union(*late_inputs))

    def draw(key: jax.Array) -> list[Any]:
        return program.run(draws, {key_slot: key})

    def finish(drawn: list[Any], *args: Any) -> Any:
        values = [*drawn, *jax.tree.leaves(args)]
        return program.call(dict(zip(draws + argument_slots, values, strict=True)))

    return Split(draw, finish, False)
