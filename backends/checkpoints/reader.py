"""Gets a stored tensor's elements into memory, converted or quantized on the way."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np

from tensact.backends.checkpoints.stored import COPIED_PIECE_BYTES, Read, Stored
from tensact.backends.cpu.conversion import convert_into
from tensact.backends.cpu.quantization import divide_into, finite_peak, quantize_into
from tensact.backends.system.threads import ThreadPolicy
from tensact.tensors import dtypes
from tensact.tensors.conversion import as_bytes, peaks_to_scales
from tensact.tensors.dtypes import HostArray
from tensact.tensors.indexing import blocks

# A thread reads this much and converts it while it is still in the cache. Smaller pieces lose
# more to Python's calls than they gain.
PIECE_BYTES = 2 << 20
# The threads divide this much of a tensor among them, and then report progress and check Ctrl-C.
STRETCH_BYTES = 64 << 20

_ONE_THREAD = ThreadPolicy(1)


class Reader:
    """`advance` is called with the number of bytes that have just been finished, and may raise."""

    def __init__(self, threads: ThreadPolicy, advance: Callable[[int], None]) -> None:
        self._threads, self._advance = threads, advance
        # Buffers that no thread is using. A new one would have to be faulted in.
        self._spare: list[HostArray] = []

    def convert(self, stored: Stored, destination: HostArray) -> None:
        if not stored.is_flat:
            self._convert_in_order(stored, destination)
            return
        flat = destination.reshape(-1)

        def convert_piece(buffer: HostArray, start: int, stop: int) -> None:
            piece = flat[start:stop]
            if piece.dtype == stored.dtype and piece.dtype != dtypes.BOOL:
                _elements(stored, as_bytes(piece), start, stop)
            else:
                convert_into(_elements(stored, buffer, start, stop), piece)

        self._each_piece(stored, 0, stored.size, convert_piece)

    def quantize(self, stored: Stored, values: HostArray, scale: HostArray) -> None:
        if not stored.is_flat or not stored.size:
            whole = np.empty(stored.shape, stored.dtype)
            self.convert(stored, whole)
            quantize_into(whole, values, scale, self._threads)
            return
        # A row is the elements that share a scale, which may be all of them.
        width = stored.size // scale.size
        rows, scales = values.reshape(-1, width), scale.reshape(-1, 1)

        def quantize_rows(buffer: HostArray, start: int, stop: int) -> None:
            source = _elements(stored, buffer, start, stop).reshape(-1, width)
            these = slice(start // width, stop // width)
            quantize_into(source, rows[these], scales[these], _ONE_THREAD)

        if width * stored.dtype.itemsize <= PIECE_BYTES:
            self._each_piece(stored, 0, stored.size, quantize_rows, unit=width)
        else:
            for row in range(len(rows)):
                self._quantize_long_row(stored, values.reshape(-1), scales[row], row * width, width)

    def _quantize_long_row(
        self, stored: Stored, values: HostArray, scale: HostArray, first: int, width: int
    ) -> None:
        """Reads the row twice: to find its scale, and then to apply that."""
        peaks = []

        def measure(buffer: HostArray, start: int, stop: int) -> None:
            peaks.append(finite_peak(_elements(stored, buffer, start, stop), _ONE_THREAD))

        def apply(buffer: HostArray, start: int, stop: int) -> None:
            source = _elements(stored, buffer, start, stop)
            divide_into(source, values[start:stop], scale, _ONE_THREAD)

        self._each_piece(stored, first, first + width, measure, is_last_pass=False)
        scale[...] = max(peaks)
        peaks_to_scales(scale)
        self._each_piece(stored, first, first + width, apply)

    def _each_piece(
        self,
        stored: Stored,
        first: int,
        last: int,
        work: Callable[[HostArray, int, int], None],
        unit: int = 1,
        is_last_pass: bool = True,
    ) -> None:
        """Run `work(buffer, start, stop)` over elements [first, last), cut at whole `unit`s."""
        itemsize = stored.dtype.itemsize
        piece = PIECE_BYTES // itemsize // unit * unit
        stretch = max(1, STRETCH_BYTES // itemsize // piece) * piece

        def run_part(base: int, start: int, stop: int) -> None:
            start, stop = base + start // unit * unit, base + stop // unit * unit
            buffer = self._take_buffer(min(piece, stop - start) * itemsize)
            for at in range(start, stop, piece):
                work(buffer, at, min(at + piece, stop))
            self._spare.append(buffer)

        for base in range(first, last, stretch):
            count = min(stretch, last - base)
            self._threads.split(count, partial(run_part, base))
            stored.file.require_unwritten()
            self._advance(count * itemsize if is_last_pass else 0)

    def _take_buffer(self, nbytes: int) -> HostArray:
        try:
            buffer = self._spare.pop()
        except IndexError:
            return np.empty(nbytes, np.uint8)
        return buffer if buffer.size >= nbytes else np.empty(nbytes, np.uint8)

    def _convert_in_order(self, stored: Stored, destination: HostArray) -> None:
        """For a compressed or Fortran-order array, which is read from its start to its end."""
        target = destination.T if stored.is_fortran else destination
        itemsize, start = stored.dtype.itemsize, 0
        with stored.inflate() if stored.inflate else nullcontext() as read:
            for key in blocks(target.shape, COPIED_PIECE_BYTES // itemsize):
                piece = target[key]
                buffer = np.empty(piece.size * itemsize, np.uint8)
                source = _elements(stored, buffer, start, start + piece.size, read)
                convert_into(source.reshape(piece.shape), piece, self._threads)
                start += piece.size
                stored.file.require_unwritten()
                self._advance(buffer.size)


def _elements(
    stored: Stored, buffer: HostArray, start: int, stop: int, read: Read | None = None
) -> HostArray:
    """Elements [start, stop) in the file's order, put into `buffer`. `read` inflates them."""
    itemsize = stored.dtype.itemsize
    raw = buffer[: (stop - start) * itemsize]
    if read is None:
        stored.file.read_into(stored.offset + start * itemsize, raw)
    else:
        read(raw)
    # In a file any byte but 0 means True, but in memory only 1 may. So bools are read as uint8.
    elements = raw if stored.dtype == dtypes.BOOL else raw.view(stored.dtype)
    return elements.byteswap(inplace=True) if stored.is_swapped else elements
