"""Finds the dense networks in a traced function, whoever wrote them, for a kernel to run whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpg.backends.lanes import cells
from jaxpg.backends.lanes.operations import Kind
from jaxpg.backends.lanes.program import Instruction, Operation, Program, Slot

_MOST_HIDDEN_LAYERS = 2

Weights = list[Float[Array, "input+1 unit"]]  # each layer's matrix, above its bias


class _Layer(NamedTuple):
    vector: Slot
    matrix: Slot
    is_transposed: bool
    bias: Slot | None = None


@dataclass(frozen=True, eq=False)
class Network:
    """Stands in a program for up to two hidden layers, and the product that follows them."""

    layers: list[_Layer]
    activations: list[Program]

    def operands(self) -> list[Slot]:
        """The features, and then the weights."""
        weights = (slot for x in self.layers for slot in (x.matrix, x.bias) if slot is not None)
        return [self.layers[0].vector, *weights]

    def weights(self, values: Sequence[Any]) -> Weights:
        """From the values of the operands that follow the features."""
        found = dict(zip(self.operands()[1:], values, strict=True))

        def of(layer: _Layer) -> Array:
            matrix = found[layer.matrix].T if layer.is_transposed else found[layer.matrix]
            bias = jnp.zeros(matrix.shape[1]) if layer.bias is None else found[layer.bias]
            return jnp.vstack([matrix, bias])

        return list(map(of, self.layers))

    def activate(self, layer: int, elementwise: cells.Elementwise, values: Array) -> Array:
        """A hidden layer's activation, on an array of any shape."""

        def rule(operation: Operation, operands: Sequence[Any]) -> Sequence[Any]:
            pairs = zip(operands, operation.operands, strict=True)
            typed = [x if isinstance(x, Array) else np.asarray(x, like.dtype) for x, like in pairs]
            return typed if operation.kind is Kind.LAYOUT else [elementwise(operation, *typed)]

        activation = self.activations[layer]
        return activation.run(activation.outputs, {activation.inputs[0]: values}, rule)[0]


class _Finder:
    def __init__(self, program: Program) -> None:
        self._program, self._varying = program, program.downstream(program.inputs)
        self._makers = {slot: x for x in program.instructions for slot in x.outputs}

    def _product(self, slot: Slot) -> _Layer | None:
        """If `slot` is a vector times weights that are the same for every sample."""
        maker = self._makers.get(slot)
        if maker is None or maker.operation.name != "dot_general":
            return None
        operation, side = maker.operation, int(maker.inputs[0] in self._varying)
        vector, matrix = maker.inputs[1 - side], maker.inputs[side]
        contracted, batch = operation.params["dimension_numbers"]
        is_dense = (
            self._varying.intersection(maker.inputs) == {vector}
            and [operation.operands[i].ndim for i in (1 - side, side)] == [1, 2]
            and [len(axes) for axes in (*contracted, *batch)] == [1, 1, 0, 0]
            and all(x.dtype == "float32" and x.size for x in operation.operands + operation.results)
        )
        return _Layer(vector, matrix, contracted[side][0] == 1) if is_dense else None

    def _layer(self, slot: Slot) -> _Layer | None:
        """If `slot` is such a product, or that plus a bias."""
        maker = self._makers.get(slot)
        if maker is None or maker.operation.name != "add":
            return self._product(slot)
        if len({x.shape for x in maker.operation.operands}) == 1:
            for product, bias in maker.inputs, maker.inputs[::-1]:
                if (layer := self._product(product)) and bias not in self._varying:
                    return layer._replace(bias=bias)
        return None

    def _hidden_layer(self, output: Slot) -> tuple[_Layer, Program] | None:
        """If `output` is an elementwise function of one layer and nothing else: both."""
        pending, seen, layers = [output], set(self._program.literals), {}
        while pending:
            if (slot := pending.pop()) in seen:
                continue
            seen.add(slot)
            if layer := self._layer(slot):
                layers[slot] = layer
            elif (maker := self._makers.get(slot)) and _is_pointwise(maker.operation):
                pending += maker.inputs
            else:
                return None
        if len(layers) != 1:
            return None
        ((slot, layer),) = layers.items()
        ends: Any = {"inputs": [slot], "outputs": [output], "captured": {}}
        needed = self._program.needed([output], [slot])
        return layer, replace(self._program, instructions=needed, **ends)

    def as_network(self, instruction: Instruction) -> Instruction:
        if not (instruction.outputs and (last := self._product(instruction.outputs[0]))):
            return instruction
        layers, activations = [last], list[Program]()
        while len(activations) < _MOST_HIDDEN_LAYERS:
            if not (found := self._hidden_layer(layers[0].vector)):
                break
            layers, activations = [found[0], *layers], [found[1], *activations]
        network = Network(layers, activations)
        return Instruction(network, network.operands(), instruction.outputs)


def _is_pointwise(operation: Operation) -> bool:
    spreads_a_scalar = operation.name == "broadcast_in_dim" and operation.operands[0].ndim == 0
    return spreads_a_scalar or operation.kind is Kind.ELEMENTWISE


def with_networks(program: Program) -> Program:
    """With a `Network` in place of each dense layer that is not a hidden one of another."""
    found = replace(program, instructions=[*map(_Finder(program).as_network, program.instructions)])
    return replace(found, instructions=found.needed(found.outputs))
