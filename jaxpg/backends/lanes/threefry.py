"""The hash behind JAX's default generator, for any kind of unsigned 32-bit word."""

from typing import Any

import numpy as np

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def hashed(key: Any, count: Any) -> tuple[Any, Any]:
    """The two words that a key's two give for a `count` below 2**32."""
    words = key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = words[0], words[1] + count
    for group in range(1, 6):
        for bits in _ROTATIONS[1 - group % 2]:
            a = a + b
            b = a ^ (b << bits | b >> 32 - bits)
        a, b = a + words[group % 3], b + (words[(group + 1) % 3] + group)
    return a, b
