"""Numbers in generated code, with Python's operators."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

BOOL, INT, UINT, LONG, FLOAT = map(np.dtype, ("bool", "int32", "uint32", "int64", "float32"))
BYTE = np.dtype("uint8")
KEY = np.dtype("uint64")  # both words of a Threefry key, the first in the low half


def type_name(dtype: np.dtype, lanes: int = 1) -> str:
    scalar = {"f": "float", "b": "i1"}.get(dtype.kind, f"i{8 * dtype.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def literal(value: Any, dtype: np.dtype) -> str:
    if dtype == FLOAT:
        return "0x" + struct.pack(">d", np.float32(value)).hex()
    return str(bool(value)).lower() if dtype == BOOL else str(int(value))


def _operator(floats: str, signed: str, unsigned: str = "", *, gives: Any = None) -> Callable:
    def apply(self: "Vector", other: Any) -> "Vector":
        a, b = self.alike(other)
        opcode = {"f": floats, "i": signed}.get(a.dtype.kind, unsigned or signed)
        return a.code.compute(f"{opcode} {a}, {b.name}", gives or a.dtype, a.lanes)

    return apply


def _reflected(operator: Callable) -> Callable:
    return lambda self, other: operator(*self.alike(other)[::-1])


class Vector:
    """A number in each lane. With one lane it is a scalar, which stands for all of them."""

    __array_ufunc__ = None  # or NumPy's scalars would not hand over to the reflected operators

    def __init__(
        self, code: Any, name: str, dtype: np.dtype, lanes: int = 1, known: Any = None
    ) -> None:
        self.code, self.name, self.dtype, self.lanes, self.known = code, name, dtype, lanes, known
        self.scope = code.scope if known is None else code.top  # in which it was computed
        self.flags: Vector | None = None  # if it is those, as zeros and ones

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("its value is not known until the code runs")

    def like(self, value: Any) -> "Vector":
        return value if isinstance(value, Vector) else self.code.constant(value, self.dtype)

    def alike(self, *others: Any) -> list["Vector"]:
        """This and the others, all as wide as the widest. Plain numbers take this one's dtype."""
        vectors = [self, *map(self.like, others)]
        if any(x.dtype == INT for x in vectors):  # a loop's index, beside one that was computed
            vectors = [x.astype(INT) if x.dtype == LONG else x for x in vectors]
        lanes = max(x.lanes for x in vectors)
        return [x.widened(lanes) for x in vectors]

    def widened(self, lanes: int) -> "Vector":
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        if self.known is not None:
            return Vector(self.code, f"splat ({self})", self.dtype, lanes, self.known)
        insert = f"insertelement {type_name(self.dtype, 2)} poison, {self}, i32 0"
        return self.code.compute(insert, self.dtype, 2).shuffled([0] * lanes)

    def shuffled(self, places: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """These lanes, where `other`'s are counted after this one's."""
        second = f"{self.type} poison" if other is None else other
        if len(places) == 1:
            return self.code.compute(f"extractelement {self}, i32 {places[0]}", self.dtype)
        mask = f"<{len(places)} x i32> <{', '.join(f'i32 {place}' for place in places)}>"
        return self.code.compute(f"shufflevector {self}, {second}, {mask}", self.dtype, len(places))

    def split(self, lanes: int) -> list["Vector"]:
        return [self.shuffled(range(i, i + lanes)) for i in range(0, self.lanes, lanes)]

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        operands = self.alike(*others)
        return self.code.intrinsic(name, self.dtype, operands[0].lanes, *operands)

    def across_lanes(self, operation: str) -> "Vector":
        if self.lanes == 1:
            return self
        return self.code.intrinsic(f"vector.reduce.{operation}", self.dtype, 1, self)

    def bits_as(self, dtype: np.dtype) -> "Vector":
        return self._cast("bitcast", dtype)

    def astype(self, dtype: np.dtype) -> "Vector":
        """As XLA converts: floats saturate, NaN becomes zero, and integers wrap."""
        kind = self.dtype.kind
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self != 0
        if kind == "f":
            name = "fptosi.sat" if dtype.kind == "i" else "fptoui.sat"
            return self.code.intrinsic(name, dtype, self.lanes, self)
        if dtype == FLOAT:
            floats = self._cast("sitofp" if kind == "i" else "uitofp", dtype)
            floats.flags = self if kind == "b" else None
            return floats
        if kind == "b" or dtype.itemsize > self.dtype.itemsize:
            return self._cast("sext" if kind == "i" else "zext", dtype)
        return self._cast("trunc" if dtype.itemsize < self.dtype.itemsize else "bitcast", dtype)

    def _cast(self, opcode: str, dtype: np.dtype) -> "Vector":
        text = f"{opcode} {self} to {type_name(dtype, self.lanes)}"
        return self.code.compute(text, dtype, self.lanes)

    def __neg__(self) -> "Vector":
        is_float = self.dtype == FLOAT
        return self.code.compute(f"fneg {self}", FLOAT, self.lanes) if is_float else 0 - self

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs") if self.dtype == FLOAT else where(self < 0, -self, self)

    def __invert__(self) -> "Vector":
        return self ^ -1

    # As in XLA, a product and a sum may contract into one multiply-add.
    __add__ = __radd__ = _operator("fadd contract", "add")
    __mul__ = __rmul__ = _operator("fmul contract", "mul")
    add_in_any_order = _operator("fadd contract reassoc nsz", "add")  # so that LLVM can vectorise
    __sub__ = _operator("fsub contract", "sub")
    __truediv__ = _operator("fdiv", "sdiv", "udiv")
    __rsub__, __rtruediv__ = _reflected(__sub__), _reflected(__truediv__)
    __mod__ = _operator("frem", "srem", "urem")
    __floordiv__ = _operator("", "udiv")  # of indices, which are never negative
    __and__ = __rand__ = _operator("", "and")
    __or__ = __ror__ = _operator("", "or")
    __xor__ = __rxor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult", gives=BOOL)
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule", gives=BOOL)
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt", gives=BOOL)
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge", gives=BOOL)
    __eq__ = _operator("fcmp oeq", "icmp eq", gives=BOOL)
    __ne__ = _operator("fcmp une", "icmp ne", gives=BOOL)


# Where an index is known in advance it is a Python integer, so these take either kind.
Index = Any


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    """If neither side is a `Vector`, both are indices."""
    if not isinstance(condition, Vector):
        return then if condition else otherwise
    typed = next((x for x in (then, otherwise) if isinstance(x, Vector)), None)
    then = condition.code.constant(then, INT) if typed is None else typed.like(then)
    then, otherwise, condition = then.alike(otherwise, condition)
    return then.code.compute(f"select {condition}, {then}, {otherwise}", then.dtype, then.lanes)


def minimum(a: Any, b: Any) -> Any:
    return where(a < b, a, b)


def maximum(a: Any, b: Any) -> Any:
    return where(a > b, a, b)


def clip(x: Any, least: Any, most: Any) -> Any:
    """NaN stays NaN."""
    return minimum(most, maximum(least, x))


def fma(a: Vector, b: Any, c: Any) -> Vector:
    return a.intrinsic("fma", b, c)
