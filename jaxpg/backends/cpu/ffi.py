"""Where things are in the structures of XLA's foreign function interface (xla/ffi/api/c_api.h)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxpg.backends.cpu.code import Pointer
from jaxpg.backends.cpu.vectors import INT, LONG, Vector, where

# Counted in 8-byte words. The interface only ever adds fields at the end.
_FRAME = {"extension": 1, "api": 2, "context": 3, "arguments": 9, "results": 14}
_API = {"create_error": 6, "schedule": 17, "count_threads": 18}
_BUFFER_DATA, _BUFFER_DIMENSIONS, _METADATA = 3, 5, 3
_VERSION = 0, 1
_RESOURCE_EXHAUSTED = 8


def _follow(structure: Pointer, word: int) -> Pointer:
    return structure.to(LONG).at(word).load_pointer()


class Frame:
    """One call of a kernel. Every array has a first axis of members, which may be broadcast."""

    def __init__(self, pointer: Pointer) -> None:
        self.pointer, self._code = pointer, pointer.code

    def _buffer(self, side: str, number: int) -> Pointer:
        return _follow(_follow(self.pointer, _FRAME[side]), number)

    def members(self, side: str = "results", number: int = 0) -> Vector:
        return _follow(self._buffer(side, number), _BUFFER_DIMENSIONS).to(LONG).load()

    def array(self, side: str, number: int, member: Vector, dtype: np.dtype, size: int) -> Pointer:
        data = _follow(self._buffer(side, number), _BUFFER_DATA).to(dtype)
        return data.at(where(self.members(side, number) == 1, 0, member), size)

    def nested(self, arguments: Sequence[Pointer], results: Sequence[Pointer]) -> Pointer:
        """A frame with which to call another kernel, for one member."""
        one = self._words({0: 1})
        fields: dict[int, Any] = {0: 0, _FRAME["extension"]: 0}
        for name in "api", "context":
            fields[_FRAME[name]] = _follow(self.pointer, _FRAME[name])
        for side, arrays in ("arguments", arguments), ("results", results):
            buffers = [self._words({_BUFFER_DATA: x, _BUFFER_DIMENSIONS: one}) for x in arrays]
            fields[_FRAME[side]] = self._words(dict(enumerate(buffers)))
        return self._words(fields)

    def is_nested(self) -> Vector:
        """XLA's own frames begin with their size."""
        return self.pointer.to(LONG).load() == 0

    def _words(self, fields: Mapping[int, Any]) -> Pointer:
        structure = self._code.on_stack(f"[{max(fields, default=0) + 1} x i64]").to(LONG)
        for place, word in fields.items():
            structure.at(place).store(word)
        return structure

    def asks_for_version(self) -> Vector:
        return _follow(self.pointer, _FRAME["extension"]).address() != 0

    def give_version(self) -> None:
        metadata = _follow(_follow(self.pointer, _FRAME["extension"]), _METADATA).to(INT)
        for place, number in enumerate((*_VERSION, 0), 6):  # the last says: no special traits
            metadata.at(place).store(number)

    def _ask(self, function: str, *fields: Any) -> Vector:
        """The address of XLA's error, or zero."""
        request = self._words(dict(enumerate([8 * (len(fields) + 2), 0, *fields])))
        callee = _follow(_follow(self.pointer, _FRAME["api"]), _API[function])
        return self._code.call(callee.name, LONG, 1, request)

    def threads(self) -> Vector:
        count = self._words({0: 1})
        self._ask("count_threads", _follow(self.pointer, _FRAME["context"]), count)
        return count.load()

    def schedule(self, task: Pointer) -> Vector:
        """Whether the thread pool took it."""
        return self._ask("schedule", _follow(self.pointer, _FRAME["context"]), task, 0) == 0

    def out_of_memory(self, message: Pointer) -> Vector:
        return self._ask("create_error", message, _RESOURCE_EXHAUSTED)
