"""Shares a kernel's tasks among the threads of XLA's pool.

The caller posts its job on a board, and takes tasks from it as any helper does. It waits only for
tasks that a helper has begun, so it finishes even if none ever comes. Waking a thread takes as long
as a small kernel, so a helper watches the board for a moment before it goes back to the pool.
"""

from collections.abc import Iterator
from typing import Any

from jaxpg.backends.cpu.code import CACHE_LINE, Code, Pointer
from jaxpg.backends.cpu.ffi import Frame
from jaxpg.backends.cpu.machine import Machine
from jaxpg.backends.cpu.vectors import BOOL, INT, LONG, Vector, minimum

RUN = "@jaxpg_run"
# A kernel's description, in words. The first two are functions, and `finish` is for one member.
DESCRIPTION = "work", "finish", "shards", "shard_bytes", "scratch_bytes", "work_per_shard"

_LEAST_SHARED_WORK = 20_000  # instructions: a few microseconds
_WATCH_NANOSECONDS = 200_000
_SPINS_BEFORE_YIELDING = 2_000  # a caller that yields to another program loses a whole time slice
_NOTICES = 8  # jobs that can be posted at once; more run without help
_NOTICE = "is_taken", "unclaimed", "visitors", "tasks", "frame", "kernel", "partial_sums", "error"
_COUNTS = "helpers", "working", "most_threads"
_LINE = CACHE_LINE // 8


class _Record:
    def __init__(self, pointer: Pointer, fields: tuple[str, ...]) -> None:
        self.pointer, self._fields, self._code = pointer.to(LONG), fields, pointer.code

    def _at(self, name: str) -> Pointer:
        return self.pointer.at(self._fields.index(name))

    def __getitem__(self, name: str) -> Vector:
        return self._code.do(f"load atomic i64, {self._at(name)} seq_cst, align 8", LONG)

    def __setitem__(self, name: str, value: Any) -> None:
        word = value.address() if isinstance(value, Pointer) else self._word(value)
        self._code.line(f"store atomic {word}, {self._at(name)} release, align 8")

    def _word(self, value: Any) -> Vector:
        return self._code.constant(0, LONG).like(value)

    def change(self, operation: str, name: str, value: Any) -> Vector:
        """Atomically. It gives what was there before."""
        text = f"atomicrmw {operation} {self._at(name)}, {self._word(value)} seq_cst"
        return self._code.do(text, LONG)

    def follow(self, name: str) -> Pointer:
        return self._at(name).load_pointer()


def _counts(code: Code) -> _Record:
    return _Record(Pointer(code, "@counts"), _COUNTS)


def _notice(code: Code, number: Any) -> _Record:
    return _Record(Pointer(code, "@board", LONG).at(number, _LINE), _NOTICE)


def _allocated(code: Code, size: Vector) -> Pointer:
    whole_lines = (size // CACHE_LINE + 1) * CACHE_LINE
    address = code.call("@aligned_alloc", LONG, 1, size.like(CACHE_LINE), whole_lines)
    return Pointer(code, code.do(f"inttoptr {address} to ptr", LONG).name)


def _nanoseconds(code: Code) -> Vector:
    time = code.on_stack("[2 x i64]").to(LONG)
    code.call("@clock_gettime", INT, 1, code.constant(1), time)  # the monotonic clock
    return time.load() * 10**9 + time.at(1).load()


def _take_tasks(code: Code, job: _Record, scratch: Pointer) -> None:
    kernel = _Record(job.follow("kernel"), DESCRIPTION)
    with code.loop() as leave_unless:
        leave_unless((unclaimed := job.change("sub", "unclaimed", 1)) > 0)
        task, shards = job["tasks"] - unclaimed, kernel["shards"]
        sums = job.follow("partial_sums").at(task * kernel["shard_bytes"])
        operands = job.follow("frame"), task // shards, task % shards, scratch, sums
        with code.when((error := code.call(kernel.follow("work").name, LONG, 1, *operands)) != 0):
            job["error"] = error


def _visit(code: Code, job: _Record, only_nested: bool) -> None:
    """While a job has a visitor it stays posted, and its caller waits."""
    counts = _counts(code)
    job.change("add", "visitors", 1)
    with code.when(job["unclaimed"] > 0):
        is_wanted = Frame(job.follow("frame")).is_nested() | (not only_nested)
        with code.when(is_wanted):
            scratch = _allocated(code, _Record(job.follow("kernel"), DESCRIPTION)["scratch_bytes"])
            with code.when(scratch.address() != 0):
                counts.change("add", "working", 1)
                _take_tasks(code, job, scratch)
                counts.change("sub", "working", 1)
                code.call("@free", None, 1, scratch)
    job.change("sub", "visitors", 1)


def _open_jobs(code: Code) -> Iterator[_Record]:
    """For a `for` statement over those that have tasks left, while there is a core to spare."""
    counts = _counts(code)
    for number in code.range(_NOTICES):
        job = _notice(code, number)
        with code.when((job["unclaimed"] > 0) & (counts["working"] < counts["most_threads"])):
            yield job


def _help(code: Code) -> None:
    since = code.variable(_nanoseconds(code))
    with code.loop() as leave_unless:
        for job in _open_jobs(code):
            _visit(code, job, only_nested=False)
            since.set(_nanoseconds(code))
        leave_unless(_nanoseconds(code) - since.get() < _WATCH_NANOSECONDS)
        code.call("@sched_yield", INT, 1)
    _counts(code).change("sub", "helpers", 1)


def _call_helpers(code: Code, frame: Frame, wanted: Vector) -> None:
    """They are counted over all jobs, so one of the pool's threads is always left to XLA."""
    counts = _counts(code)
    with code.loop() as leave_unless:
        leave_unless(counts["helpers"] < wanted)
        is_called = code.variable(code.constant(False, BOOL))
        with code.when(counts.change("add", "helpers", 1) < wanted):
            is_called.set(frame.schedule(Pointer(code, "@help")))
        with code.when(~is_called.get()):
            counts.change("sub", "helpers", 1)
        leave_unless(is_called.get())


def _wait_for_visitors(code: Code, job: _Record, is_outermost: Vector) -> None:
    """Their tasks may call other kernels. The outermost caller helps with those meanwhile."""
    spins = code.variable(0)
    with code.loop() as leave_unless:
        leave_unless(job["visitors"] > 0)
        with code.when(is_outermost):
            for other in _open_jobs(code):
                _visit(code, other, only_nested=True)
        spins.set(spins.get() + 1)
        with code.when(spins.get() > _SPINS_BEFORE_YIELDING):
            code.call("@sched_yield", INT, 1)
        code.call("@llvm.x86.sse2.pause", None, 1)


def _do_job(code: Code, frame: Frame, kernel: _Record, scratch: Pointer, sums: Pointer) -> Vector:
    counts, tasks = _counts(code), frame.members() * kernel["shards"]
    threads = minimum(minimum(frame.threads(), counts["most_threads"]), tasks)
    is_shared = (threads > 1) & (tasks * kernel["work_per_shard"] > _LEAST_SHARED_WORK)
    private = _Record(code.on_stack(f"[{_LINE} x i64]"), _NOTICE)
    private["visitors"] = 0
    (chosen := code.on_stack("ptr").to(LONG)).store(private.pointer.address())
    number = code.variable(0)
    with code.loop() as leave_unless:
        leave_unless(is_shared & (number.get() < _NOTICES))
        notice = _notice(code, number.get())
        with code.when(notice.change("xchg", "is_taken", 1) == 0):
            chosen.store(notice.pointer.address())
            number.set(_NOTICES)
        number.set(number.get() + 1)

    job = _Record(chosen.load_pointer(), _NOTICE)
    job["tasks"], job["frame"], job["kernel"] = tasks, frame.pointer, kernel.pointer
    job["partial_sums"], job["error"] = sums, 0
    counts.change("add", "working", uncounted := (~frame.is_nested()).astype(LONG))
    job["unclaimed"] = tasks
    with code.when(is_shared):
        _call_helpers(code, frame, threads - 1)
    _take_tasks(code, job, scratch)
    counts.change("sub", "working", uncounted)
    _wait_for_visitors(code, job, uncounted > 0)
    error, job["is_taken"] = job["error"], 0
    for member in code.range(frame.members()):
        own = sums.at(member * kernel["shards"] * kernel["shard_bytes"])
        code.call(kernel.follow("finish").name, None, 1, frame.pointer, member, own)
    return error


def _run(code: Code) -> Vector:
    frame, kernel = Frame(Pointer(code, "%frame")), _Record(Pointer(code, "%kernel"), DESCRIPTION)
    error = code.variable(0)
    with code.when(asks := frame.asks_for_version()):
        frame.give_version()
    with code.when(~asks):
        scratch = _allocated(code, kernel["scratch_bytes"])
        sums = _allocated(code, frame.members() * kernel["shards"] * kernel["shard_bytes"])
        with code.when(has_memory := (scratch.address() != 0) & (sums.address() != 0)):
            error.set(_do_job(code, frame, kernel, scratch, sums))
        with code.when(~has_memory):
            error.set(frame.out_of_memory(Pointer(code, "@message")))
        for memory in scratch, sums:
            code.call("@free", None, 1, memory)
    return error.get()


def source(machine: Machine, threads: int) -> str:
    """The module that defines `RUN`, a function of XLA's call frame and a kernel's description."""
    helping, running, message = Code(machine), Code(machine), "no memory for a jaxpg kernel"
    _help(helping)
    error = _run(running)
    return "\n".join([
        f"@board = internal global [{_NOTICES * _LINE} x i64] zeroinitializer, align {CACHE_LINE}",
        f"@counts = internal global [3 x i64] [i64 0, i64 0, i64 {threads}], align {CACHE_LINE}",
        f'@message = internal constant [{len(message) + 1} x i8] c"{message}\\00"',
        *(helping.declarations | running.declarations).values(),
        helping.definition("internal void @help(ptr %unused)"),
        running.definition(f"i64 {RUN}(ptr %frame, ptr %kernel)", f"ret {error}"),
    ])  # fmt: skip
