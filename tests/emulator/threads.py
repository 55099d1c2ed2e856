"""Decodes a lowered kernel, and steps a block's 128 threads through it together."""

import re
from typing import Any, NamedTuple

import numpy as np
from jaxlib.mlir import ir

from emulator import arithmetic
from emulator.memory import FaultError, Memory

_THREADS = np.arange(128)
_DTYPES = {"f32": "f4", "i1": "?", "i8": "i1", "i32": "i4", "i64": "i8", "index": "i8"}
_BUFFER = 2**40  # an address is a buffer's number times this, plus an offset in bytes
_HAS_EFFECTS = re.compile(r"store|barrier|inline_asm|^scf\.|^gpu\.launch")


class Op(NamedTuple):
    name: str
    operands: list[int]
    results: list[int]
    text: dict[str, str]  # its attributes
    type: str  # of its first result, as is the rest
    dtype: Any
    length: int
    strides: list[int]
    regions: list[tuple[list[int], list["Op"]]]  # each one's arguments and body

    def numbers(self, attribute):
        return list(map(int, re.findall(r"(?<![a-z\d])-?\d+", self.text[attribute])))


class Ref(NamedTuple):
    address: np.ndarray
    strides: list[int]  # in bytes

    def at(self, indices):
        return self.address + sum(i * x for i, x in zip(indices, self.strides, strict=False))


def _element(type_):
    """The dtype and the number of entries of a scalar or vector, or of a memref's scalars."""
    found = re.match(r"vector<(\d+)x(\w+)|(?:memref<(?:[\d?]+x)*)?(\w+)", type_)
    return np.dtype(_DTYPES.get(found and (found[2] or found[3]), "i8")), int(
        (found and found[1]) or 1
    )


def decoded(module):
    """The kernel's entry point, without what nothing uses, such as the load in each store."""
    names = {}

    def number(value):
        return names.setdefault(value, len(names))

    def block_of(block):
        ops = [x.operation for x in block.operations]
        return list(map(number, block.arguments)), list(map(op_of, ops))

    def op_of(op):
        text = {name: str(op.attributes[name]) for name in op.attributes}
        type_, strides = str(op.results[0].type) if op.results else "", []
        dtype, length = _element(type_)
        if op.name.endswith("constant") and dtype == np.float32:
            text["value"] = repr(ir.FloatAttr(op.attributes["value"]).value)
        if type_.startswith("memref"):
            strides = ir.MemRefType(op.results[0].type).get_strides_and_offset()[0]
        slots = [list(map(number, values)) for values in (op.operands, op.results)]
        regions = [block_of(x.blocks[0]) for x in op.regions if x.blocks]
        return Op(
            op.name,
            *slots,
            text,
            type_,
            dtype,
            length,
            [x * dtype.itemsize for x in strides],
            regions,
        )

    def pruned(ops, used):
        kept = []
        for op in reversed(ops):
            if _HAS_EFFECTS.search(op.name) or used.intersection(op.results):
                regions = [(arguments, pruned(body, used)) for arguments, body in op.regions]
                used.update(op.operands)
                kept.append(op._replace(regions=regions))
        return kept[::-1]

    entry = next(x for x in block_of(module.body)[1] if x.name == "func.func" and x.regions)
    return entry.regions[0][0], pruned(entry.regions[0][1], set())


def _uniform(value):
    if (value != value.flat[0]).any():
        raise FaultError("threads of a block disagree about a loop or a buffer")
    return value.flat[0].item()


def _everywhere(value, dtype=np.int64):
    return np.broadcast_to(np.asarray(value, dtype).reshape(-1, 1), (len(_THREADS), 1))


class Grid:
    """Each method that is named after an operation takes it and its operands' values."""

    def __init__(self, program, buffers):
        (_, table), self._body = program
        self._buffers, self._values = [*buffers, None], {table: "table"}

    def run(self):
        with np.errstate(all="ignore"):
            self._execute(self._body)

    def _execute(self, ops):
        for op in ops:
            operands = [self._values.get(x) for x in op.operands]
            if op.name in ("scf.yield", "scf.condition"):
                return operands
            if function := arithmetic.ELEMENTWISE.get(op.name.rpartition(".")[2]):
                result = function(*operands).astype(op.dtype)
            else:
                result = getattr(self, op.name.replace(".", "_"))(op, *operands)
            self._values.update(zip(op.results, result if op.regions else [result], strict=False))
        return None

    def _enter(self, region, arguments):
        self._values.update(zip(region[0], arguments, strict=False))
        return self._execute(region[1])

    # Blocks and loops

    def gpu_launch(self, op, *operands):
        *grid, threads, _, _, shared = map(_uniform, operands[-7:])
        if threads != len(_THREADS) or grid[0] >= 2**31 or max(grid[1:]) > 65_535:
            raise FaultError("a grid that CUDA does not allow")
        for number, block in enumerate(np.ndindex(*grid)):
            self._block = block
            self._buffers[-1], self._warps = Memory(shared), 4 * number + _THREADS // 32
            self._enter(op.regions[0], [])
        return []

    def _along_axis(self, op, values):
        return _everywhere(values["xyz".index(re.findall(r"\b[xyz]\b", op.text["dimension"])[-1])])

    def gpu_thread_id(self, op):
        return self._along_axis(op, (_THREADS, 0, 0))

    def gpu_block_dim(self, op):
        return self._along_axis(op, (len(_THREADS), 1, 1))

    def gpu_block_id(self, op):
        return self._along_axis(op, self._block)

    def gpu_barrier(self, op):
        self._buffers[-1].synchronise()

    def scf_for(self, op, start, stop, step, *carry):
        for i in range(*map(_uniform, (start, stop, step))):
            carry = self._enter(op.regions[0], [_everywhere(i, start.dtype), *carry])
        return carry

    def scf_while(self, op, *carry):
        while True:
            goes_on, *carry = self._enter(op.regions[0], carry)
            if not _uniform(goes_on):
                return carry
            carry = self._enter(op.regions[1], carry)

    def llvm_inline_asm(self, op, *operands):
        code = op.text["asm_string"]
        if "bar.sync" in code:
            return self.gpu_barrier(op)
        if "fence" in code:  # it orders asynchronous copies, of which there are none
            return None
        return arithmetic.INSTRUCTIONS[re.search(r"[a-z][\w.]+", code)[0]](*operands)

    # Between threads

    def nvvm_shfl_sync(self, op, mask, value, other, clamp):
        is_butterfly, other = "bfly" in op.text["kind"], other[:, 0]
        return value[_THREADS ^ other if is_butterfly else _THREADS // 32 * 32 + other]

    def nvvm_redux_sync(self, op, value, mask):
        reduce = {"max": np.max, "add": np.sum}[re.findall(r"\w+", op.text["kind"])[-1]]
        return np.repeat(reduce(value.reshape(4, 32), 1), 32)[:, None].astype(op.dtype)

    # Addresses

    def gpu_dynamic_shared_memory(self, op):
        return Ref(_everywhere((len(self._buffers) - 1) * _BUFFER), [1])

    def memref_view(self, op, ref, offset):
        return Ref(ref.address + offset, op.strides)

    def memref_subview(self, op, ref, *dynamic):
        remaining = iter(dynamic)
        offsets = [next(remaining) if x < 0 else x for x in op.numbers("static_offsets")]
        return Ref(ref.at(offsets), op.strides)

    def memref_expand_shape(self, op, ref):
        return Ref(ref.address, op.strides)

    memref_collapse_shape = memref_expand_shape

    def builtin_unrealized_conversion_cast(self, op, value):
        """Between a memref and LLVM's record of it, whose fields 1 and 2 locate its data."""
        if op.type.startswith("memref"):
            return Ref(value[1,] + value[2,] * op.dtype.itemsize, op.strides)
        return {(1,): value.address, (2,): _everywhere(0)} if "struct" in op.type else None

    def llvm_insertvalue(self, op, record, value):
        return record | {tuple(op.numbers("position")): value}

    def llvm_extractvalue(self, op, record):
        return record[tuple(op.numbers("position"))]

    def llvm_getelementptr(self, op, pointer, index=None):
        index = op.numbers("rawConstantIndices")[0] if index is None else index.astype(np.int64)
        if isinstance(pointer, str):  # the table of the kernel's buffers
            return index
        dtype, length = _element(op.text["elem_type"])
        return pointer + index * dtype.itemsize * length

    def llvm_ptrtoint(self, op, value):
        return value

    llvm_inttoptr = llvm_ptrtoint

    # Memory

    def _located(self, address):
        return self._buffers[_uniform(address // _BUFFER)], address[:, 0] % _BUFFER

    def llvm_load(self, op, address):
        if isinstance(address, int):
            return _everywhere(address * _BUFFER)
        memory, starts = self._located(address)
        return memory.read(self._warps, starts, op.length * op.dtype.itemsize).view(op.dtype)

    def llvm_store(self, op, value, address):
        memory, starts = self._located(address)
        memory.write(self._warps, starts, np.ascontiguousarray(value).view(np.uint8))

    def memref_load(self, op, ref, *indices):
        return self.llvm_load(op, ref.at(indices))

    def memref_store(self, op, value, ref, *indices):
        self.llvm_store(op, value, ref.at(indices))

    vector_load, vector_store = memref_load, memref_store

    # Values and vectors

    def arith_constant(self, op):
        text = op.text["value"].partition(" :")[0]
        parse = float if op.dtype == np.float32 else int
        return _everywhere(text == "true" if op.dtype == bool else parse(text), op.dtype)

    llvm_mlir_constant = arith_constant

    def llvm_mlir_undef(self, op):
        return {} if "struct" in op.type else np.zeros((len(_THREADS), op.length), op.dtype)

    def arith_cmpi(self, op, *operands):
        return arithmetic.INTEGER_COMPARISONS[op.numbers("predicate")[0]](*operands)

    def arith_cmpf(self, op, *operands):
        return arithmetic.FLOAT_COMPARISONS[op.numbers("predicate")[0]](*operands)

    def arith_trunci(self, op, value):
        return (value & 1 if op.dtype == bool else value).astype(op.dtype)

    def arith_bitcast(self, op, value):
        return np.ascontiguousarray(value).view(op.dtype)

    vector_bitcast = arith_bitcast

    def vector_broadcast(self, op, value):
        return np.broadcast_to(value, (len(_THREADS), op.length))

    def vector_extract(self, op, vector):
        return vector[:, op.numbers("static_position")]

    def vector_extract_strided_slice(self, op, vector):
        return vector[:, op.numbers("offsets")[0] :][:, : op.length]

    def vector_shuffle(self, op, *vectors):
        return np.concatenate(vectors, 1)[:, op.numbers("mask")]

    def vector_insert(self, op, entry, vector):
        return np.where(np.arange(op.length) == op.numbers("static_position")[0], entry, vector)

    def llvm_extractelement(self, op, vector, place):
        return vector[:, [_uniform(place)]]

    def llvm_insertelement(self, op, vector, entry, place):
        return np.where(np.arange(op.length) == place, entry, vector)
