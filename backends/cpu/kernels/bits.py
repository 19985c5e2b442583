"""The XNOR product, 64 signs at a time, in blocks that stay in cache."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refnn.backends.cpu.kernels.blocks import BLOCK, SHARES, block_rows, copy_runs
from refnn.backends.cpu.kernels.threads import parallel_map
from refnn.backends.interface import Buffer, Kernel

WORD = np.dtype("<u8")
_SMALL = 4096  # pairs of words in a group, up to which all groups are taken at once
_WIDE = 32  # words in a row, from which it pays to go along rows
_FEW = 4  # rows, beyond which it pays to transpose the other operand
_ACROSS = 1024  # words that one word meets in a loop of NumPy's, for it to run at full speed
_WORDS = 2 * BLOCK  # for one call
_COUNTS = 8 * _WORDS  # that are added up at once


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
    if size == 1:  # which is how a kernel's signs are read out
        signs = np.unpackbits(w, count=groups * columns, bitorder="little").view(np.int8) * 2 - 1
        out[...] = ((x & 1).view(np.int8) * 2 - 1) * signs.reshape(groups, 1, columns)
        return out
    width = -(-size // 64)
    if size % 64:
        left, right = _as_words(x, width), _cut(w, groups * columns, size, width)
        for words in (left, right):
            words[..., -1] &= (1 << size % 64) - 1
    else:
        left, right = (np.ascontiguousarray(bits).view(WORD) for bits in (x, w))
    right = right.reshape(groups, columns, width)
    if count * columns * width <= _SMALL:
        np.add.reduce(np.bitwise_count(left[:, :, None] ^ right[:, None]), -1, np.int32, out)
    else:
        along_rows = width >= _WIDE and min(count, columns) <= _FEW
        count_differences = _row_by_row if along_rows else _word_by_word
        for rows, kernel, counts in zip(left, right, out):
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
    copy_runs(longer[..., : x.shape[-1]], x)
    return longer


def _as_words(x: Buffer, width: int) -> Buffer:
    return _filled_up(x, 8 * width).view(WORD)


def _cut(run: Buffer, count: int, size: int, width: int) -> Buffer:
    """Cut a run of bits into rows of `size`, each starting on a word. Spare bits may be set."""
    if size % 8 == 0:
        return _as_words(run.reshape(count, size // 8), width)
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
    width = few.shape[1]
    across = block_rows((len(many),), min(max(_ACROSS, _WORDS // len(few)), _COUNTS // width))
    down = block_rows((len(few), across), min(_WORDS, _COUNTS // width))
    depth = block_rows((width, down, across), _WORDS)
    runs = {j: many[j : j + across].T.copy()[:, None] for j in range(0, len(many), across)}
    corners = [(i, j) for j in runs for i in range(0, len(few), down)]

    def fill(share: list[tuple[int, int]]) -> None:
        scratch = np.empty(depth * down * across, WORD), np.empty(width * down * across, np.uint8)
        for i, j in share:
            ours, theirs = few[i : i + down].T[..., None], runs[j]
            shape = ours.shape[1], theirs.shape[2]
            words = np.ndarray((depth, *shape), WORD, scratch[0])
            counts = np.ndarray((width, *shape), np.uint8, scratch[1])
            with np.errstate():  # which restores the size of the buffer
                np.setbufsize(128)  # or NumPy copies each run into it, at twice the xor's cost
                for k in range(0, width, depth):
                    at, differing = slice(k, k + depth), words[: width - k]
                    np.bitwise_count(np.bitwise_xor(ours[at], theirs[at], differing), counts[at])
            out[i : i + down, j : j + across] = _total(counts)

    step = -(-len(corners) // SHARES)
    parallel_map(fill, [corners[i : i + step] for i in range(0, len(corners), step)])


def _total(counts: Buffer) -> Buffer:
    """Sum over the first axis, in place at first: three words' counts still fit in a byte."""
    third = len(counts) // 3
    first, second, rest = counts[:third], counts[third : 2 * third], counts[2 * third :]
    rest[:third] += first
    rest[:third] += second
    return np.add.reduce(rest, 0, np.min_scalar_type(64 * len(counts)))


KERNELS: dict[str, Kernel] = {"pack_bits": pack_bits, "xnor_matmul": xnor_matmul}
