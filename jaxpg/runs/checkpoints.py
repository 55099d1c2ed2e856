"""One state as one Orbax checkpoint: named host arrays, so that it is tied to no device."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

Arrays = dict[str, np.ndarray]

_CHECKSUM = "checksum"


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_leaves(tree: PyTree) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def to_arrays(state: PyTree) -> Arrays:
    arrays = {name: np.asarray(_raw(x)) for name, x in named_leaves(state).items()}
    return {name: array for name, array in arrays.items() if array.size}  # Orbax's rule


def array_shapes(like: PyTree) -> dict[str, tuple[int, ...]]:
    """The shapes of what `to_arrays` gives, from those of a state."""
    raw = jax.eval_shape(lambda state: jax.tree.map(_raw, state), like)
    return {name: x.shape for name, x in named_leaves(raw).items() if x.size}


def from_arrays(arrays: Arrays, like: PyTree) -> PyTree:
    """The inverse of `to_arrays`. Raises unless they are exactly the arrays that `like` has."""
    left = dict(arrays)

    def leaf(path: Any, like: Any) -> jax.Array:
        wanted = jax.eval_shape(jax.random.key_data, like) if _is_key(like) else like
        array = left.pop(_name(path), None) if wanted.size else np.zeros(wanted.shape, wanted.dtype)
        if array is None or array.shape != wanted.shape:
            found = "is missing" if array is None else f"has shape {array.shape}"
            raise ValueError(
                f"the checkpoint does not fit this algorithm: {_name(path)} {found}, and should "
                f"have shape {wanted.shape}"
            )
        value = jax.device_put(array.astype(wanted.dtype))
        return jax.random.wrap_key_data(value, dtype=like.dtype) if _is_key(like) else value

    state = jax.tree.map_with_path(leaf, like)
    if left:
        raise ValueError(f"the checkpoint does not fit this algorithm, which has no {min(left)}")
    return state


def checksum(arrays: Arrays) -> int:
    return zlib.crc32(b"".join(name.encode() + arrays[name].tobytes() for name in sorted(arrays)))


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns at every write that OCDBT is off, which shows once a suite has set up logging."""
    return "Skipping merge of OCDBT" not in str(record.msg)


@contextmanager
def _checkpointer() -> Iterator[Any]:
    # Orbax logs through absl, which would configure the root logger if that had no handler.
    logging.root.addHandler(handler := logging.NullHandler())
    logging.getLogger("absl").addFilter(_is_news)
    try:
        with _new_checkpointer() as checkpointer:
            yield checkpointer
    finally:
        logging.root.removeHandler(handler)
        logging.getLogger("absl").removeFilter(_is_news)


def _new_checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import

    this = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=this, active_processes={this})
    # With OCDBT, Orbax takes brackets in a path for a pattern, and silently loses the arrays.
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def write(path: Path, arrays: Arrays) -> None:
    """`path` appears whole or not at all: Orbax writes elsewhere, and renames."""
    with _checkpointer() as checkpointer:
        checkpointer.save(path, arrays | {_CHECKSUM: np.array(checksum(arrays))})


def read(path: Path) -> Arrays:
    with _checkpointer() as checkpointer:
        arrays = checkpointer.restore(path)
    if arrays.pop(_CHECKSUM, None) != checksum(arrays):
        raise ValueError("its checksum is wrong")
    return arrays
