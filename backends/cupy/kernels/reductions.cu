// Sums, extremes and running sums along one axis.
#include "columns.cuh"
#include "rows.cuh"

// x is [rows, width], and y is [rows, pieces]. A long row is cut up so that many blocks share it.
template <class Op, class T, class R>
__global__ BY_ROWS void reduce_rows(const T* x, R* y, Index rows, Index width, Index pieces,
                                    Index piece) {
  Index row = row_number(), start = pop_digit(row, pieces) * piece;
  if (row >= rows) return;
  auto total = Row{Min::of(piece, width - start)}.reduce<Op>(Itself{}, x + row * width + start);
  if (threadIdx.x == 0) y[row_number()] = narrow<R>(total);
}

// x is [matrices, rows, columns], and y is [matrices, tiles_down, columns].
template <class Op, class T, class R>
__global__ void reduce_columns(Tiling tiling, const T* x, R* y) {
  Tile tile(tiling);
  Matrix<T> matrix{x + tile.matrix * tiling.rows * tiling.columns, tiling.columns, 1};
  tile.write(y, tile.reduce<Op>(Itself{}, matrix));
}

// A thread runs down one piece of one column of x [matrices, rows, columns]. With no `y` it writes
// the piece's sum to `sums` [matrices, pieces, columns]. Otherwise it reads running ones there.
template <class T>
__global__ void running_sum(const T* x, Wide<T>* sums, T* y, Index threads, Index rows,
                            Index columns, Index pieces, Index piece) {
  Index me = thread_number(), matrix = me;
  if (me >= threads) return;
  Index column = pop_digit(matrix, columns), first = pop_digit(matrix, pieces) * piece;
  Wide<T> total = y && first ? sums[me - columns] : 0;
  for (Index row = first; row < Min::of(first + piece, rows); row++) {
    Index at = (matrix * rows + row) * columns + column;
    total = Sum::of(total, widen(x[at]));
    if (y) y[at] = narrow<T>(total);
  }
  if (!y) sums[me] = total;
}
