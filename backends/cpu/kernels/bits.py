"""The XNOR product, 64 signs at a time, in blocks that stay in cache."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refnn.backends.cpu.kernels.blocks import BLOCK
from refnn.backends.interface import Buffer, Kernel

WORD = np.dtype("<u8")
WIDE = 32  # words in a row, from which it pays to go along rows


def pack_bits(x: Buffer, *, out: Buffer = None) -> Buffer:
    # NumPy takes 40 ns to start on a row, so rows are filled up to whole bytes and packed as one.
    width = -(-x.shape[-1] // 8)
    whole = _filled_up(x, 8 * width) if x.shape[-1] % 8 else x
    packed = np.packbits(whole, bitorder="little").reshape(*x.shape[:-1], width)
    if out is None:
        return packed
    out[...] = packed
    return out


def xnor_matmul(x: Buffer, w: Buffer, *, size: int, columns: int, out: Buffer = None) -> Buffer:
    groups, count, _ = x.shape
    out = np.empty((groups, count, columns), np.int32) if out is None else out
    if not out.size or not size:
        out[...] = 0
        return out
    width = -(-size // 64)
    left, right = _as_words(x, width), _cut(w, groups * columns, size, width)
    if size % 64:  # both are copies in this case
        for words in (left, right):
            words[..., -1] &= (1 << size % 64) - 1
    count_differences = _row_by_row if width >= WIDE else _word_by_word
    for rows, kernel, counts in zip(left, right.reshape(groups, columns, width), out):
        if count <= columns:
            count_differences(rows, kernel, counts)
        else:
            count_differences(kernel, rows, counts.T)
    out *= -2
    out += size
    return out


def _filled_up(x: Buffer, length: int) -> Buffer:
    """Copy `x`, with zeros to make its last axis this long."""
    longer = np.zeros((*x.shape[:-1], length), x.dtype)
    longer[..., : x.shape[-1]] = x
    return longer


def _as_words(x: Buffer, width: int) -> Buffer:
    return _filled_up(x, 8 * width).view(WORD)


def _cut(run: Buffer, count: int, size: int, width: int) -> Buffer:
    """Cut a run of bits into rows of `size`, each starting on a word. Spare bits may be set."""
    if size % 64 == 0:
        return np.ascontiguousarray(run).view(WORD).reshape(count, width)
    first, shift = np.divmod(np.arange(count, dtype=WORD) * size, 64)
    windows = sliding_window_view(_as_words(run, len(run) // 8 + 2), width)
    low, high = windows[first], windows[first + 1]
    low >>= shift[:, None]
    high <<= 64 - shift[:, None]  # NumPy shifts by 64 to zero
    low |= high
    return low


# Both of these set `out[i, j]` to the number of bits in which `few[i]` and `many[j]` differ. NumPy
# is slow to broadcast or sum along short rows, and each avoids that in its own way.


def _row_by_row(few: Buffer, many: Buffer, out: Buffer) -> None:
    """Repeat a row to fill a block, and let BLAS add up the counts. `many` is read as it lies."""
    width = few.shape[1]
    shape = max(1, min(len(many), BLOCK // width)), width
    exact = np.float32 if 64 * width <= 2**24 else np.float64
    scratch = [np.empty(shape, dtype) for dtype in (WORD, WORD, np.uint8, exact)]
    ones = np.ones(width, exact)
    for row, totals in zip(few, out):
        scratch[0][...] = row
        for j in range(0, len(many), shape[0]):
            others = many[j : j + shape[0]]
            repeated, words, counts, floats = (x[: len(others)] for x in scratch)
            floats[...] = np.bitwise_count(np.bitwise_xor(repeated, others, words), counts)
            totals[j : j + shape[0]] = np.dot(floats, ones)


def _word_by_word(few: Buffer, many: Buffer, out: Buffer) -> None:
    """Transpose `many`, so that one word at a time meets the same word of all its rows."""
    across = min(len(many), BLOCK)
    down = min(len(few), BLOCK // across)
    total = np.min_scalar_type(64 * few.shape[1])
    scratch = [np.empty((down, across), dtype) for dtype in (WORD, np.uint8, total)]
    for j in range(0, len(many), across):
        others = np.ascontiguousarray(many[j : j + across].T)
        for i in range(0, len(few), down):
            rows = few[i : i + down].T[..., None]
            words, counts, totals = (x[: rows.shape[1], : others.shape[1]] for x in scratch)
            totals[...] = 0
            for ours, theirs in zip(rows, others):
                totals += np.bitwise_count(np.bitwise_xor(ours, theirs, words), counts)
            out[i : i + down, j : j + across] = totals


KERNELS: dict[str, Kernel] = {"pack_bits": pack_bits, "xnor_matmul": xnor_matmul}
