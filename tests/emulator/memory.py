"""One buffer's bytes, and who has touched each of them since they were last in step."""

import numpy as np

_NOBODY, _SEVERAL = -1, -2


class FaultError(Exception):
    pass


class Memory:
    """A warp's threads count as one actor, since they run in step."""

    def __init__(self, size):
        self._bytes, self._is_set = np.zeros(size, np.uint8), np.zeros(size, bool)
        self._is_written = np.zeros(size, bool)
        self._reader, self._writer = np.full((2, size), _NOBODY)

    @classmethod
    def holding(cls, array):
        memory = cls(array.nbytes)
        memory._bytes[:], memory._is_set[:] = array.ravel().view(np.uint8), True
        return memory

    def _places(self, starts, width):
        if (starts % width).any():
            raise FaultError("a misaligned access")
        if starts.min() < 0 or starts.max() + width > len(self._bytes):
            raise FaultError("an access out of bounds")
        return starts[:, None] + np.arange(width)

    def read(self, warps, starts, width):
        """`width` bytes for each thread."""
        places, warps = self._places(starts, width), warps[:, None]
        if not self._is_set[places].all():
            raise FaultError("a read of what was never written")
        writer = self._writer[places]
        if ((writer != _NOBODY) & (writer != warps)).any():
            raise FaultError("a race: a read of what another warp wrote")
        _note(self._reader, places, warps)
        return self._bytes[places]

    def write(self, warps, starts, data):
        """Several threads may write one place, if they agree."""
        places, warps = self._places(starts, data.shape[1]), warps[:, None]
        reader, writer = self._reader[places], self._writer[places]
        if ((reader != _NOBODY) & (reader != warps)).any():
            raise FaultError("a race: a write over what another warp read")
        if ((writer != _NOBODY) & (writer != warps) & (self._bytes[places] != data)).any():
            raise FaultError("a race: a write over what another warp wrote")
        self._bytes[places], self._is_set[places], self._is_written[places] = data, True, True
        if (self._bytes[places] != data).any():
            raise FaultError("a race: threads write different values to one place")
        _note(self._writer, places, warps)

    def synchronise(self):
        self._reader[:] = self._writer[:] = _NOBODY

    def result(self, like):
        if not self._is_written.all():
            raise FaultError("a result that is not wholly written")
        return self._bytes.view(like.dtype).reshape(like.shape)


def _note(actors, places, warps):
    before = actors[places]
    actors[places] = warps
    is_shared = (actors[places] != warps) | (before != _NOBODY) & (before != warps)
    actors[places[is_shared]] = _SEVERAL
