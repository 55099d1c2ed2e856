"""The one table of JAX's operations. One that is not listed is left to XLA, as it is."""

from enum import Enum, auto
from typing import NamedTuple


class UnsupportedError(Exception):
    """Names something that a kernel cannot do."""


class Kind(Enum):
    ELEMENTWISE = auto()
    LAYOUT = auto()  # moves entries to places that are known in advance
    INDEXING = auto()  # moves them to places that are computed
    REDUCTION = auto()
    SEARCH = auto()
    SEQUENCE = auto()  # goes along an axis, and keeps its length
    PRODUCT = auto()
    TRIANGULAR = auto()
    RANDOM = auto()
    CALL = auto()  # holds a program of its own
    CONTROL = auto()  # repeats or chooses among those that it holds


class Entry(NamedTuple):
    kind: Kind
    in_lanes: str  # the dtypes that a GPU kernel can do it for: [f]loat32, [i]nt32, [b]ool


_ROWS = (
    (Kind.ELEMENTWISE, "fib", "convert_element_type eq ne select_n stop_gradient"),
    (Kind.ELEMENTWISE, "fi", "abs add clamp ge gt integer_pow le lt max min mul neg square sub"),
    (Kind.ELEMENTWISE, "f", "atan2 ceil cos div erf exp floor log logistic rem round rsqrt"),
    (Kind.ELEMENTWISE, "f", "add_any sign sin sqrt tanh"),
    (Kind.ELEMENTWISE, "ib", "and not or xor"),
    (Kind.ELEMENTWISE, "", "bitcast_convert_type erf_inv log1p one_minus_square pow"),
    (Kind.ELEMENTWISE, "", "acos asin atan cbrt exp2 expm1 is_finite le_to lt_to tan"),
    (Kind.ELEMENTWISE, "", "shift_left shift_right_arithmetic shift_right_logical"),
    (Kind.LAYOUT, "fib", "broadcast_in_dim concatenate copy iota reshape rev slice squeeze stack"),
    (Kind.LAYOUT, "fib", "pad split transpose unstack"),
    (Kind.LAYOUT, "", "device_put empty name tile"),
    (Kind.INDEXING, "fib", "dynamic_slice"),
    (Kind.INDEXING, "", "dynamic_update_slice gather"),
    (Kind.INDEXING, "", "scatter scatter-add scatter-max scatter-min scatter-mul"),
    (Kind.REDUCTION, "fi", "reduce_max reduce_min reduce_prod reduce_sum"),
    (Kind.REDUCTION, "ib", "reduce_and reduce_or"),
    (Kind.SEARCH, "fi", "argmax"),
    (Kind.SEARCH, "", "argmin"),
    (Kind.SEQUENCE, "", "cummax cummin cumprod cumsum sort"),
    (Kind.PRODUCT, "", "conv_general_dilated dot_general"),
    (Kind.TRIANGULAR, "", "cholesky triangular_solve"),
    (Kind.RANDOM, "", "random_bits random_split random_unwrap random_wrap"),
    (Kind.RANDOM, "", "random_clone random_fold_in random_seed"),
    (Kind.CALL, "fib", "custom_jvp_call"),
    (Kind.CALL, "", "closed_call custom_vjp_call custom_vmap_call jit remat2"),
    (Kind.CALL, "", "custom_linear_solve"),
    (Kind.CALL, "", "jaxpg_native"),  # a CPU kernel
    (Kind.CONTROL, "", "cond scan while"),
)
OPERATIONS = {name: Entry(kind, dtypes) for kind, dtypes, names in _ROWS for name in names.split()}
