// Layer, RMS and batch normalization of x [rows, columns]. A variance is always a sum of squares about
// a mean, since mean(x * x) - mean(x)**2 cancels.
#include "columns.cuh"
#include "rows.cuh"

template <class T, class S, class O>
__global__ BY_ROWS void layer_norm(const T* x, const S* scale, const O* offset, T* y,
                                   Wide<T>* means, Wide<T>* variances, Index rows, Index width,
                                   Wide<T> eps) {
  using W = Wide<T>;
  Index n = row_number();
  if (n >= rows) return;
  Row row{width};
  x += n * width;
  W mean = row.reduce<Sum>(Itself{}, x) / width;
  W variance = row.reduce<Sum>([=](W x) { return (x - mean) * (x - mean); }, x) / width;
  W inverse = rsqrt(variance + eps);
  auto normalized = [=](W x, W scale, W offset) { return (x - mean) * inverse * scale + offset; };
  row.map(y + n * width, normalized, x, scale, offset);
  if (threadIdx.x == 0) means[n] = mean, variances[n] = variance;
}

// With h = g * scale: dx = inverse * (h - mean(h) - standard * mean(h * standard))
template <class T, class S>
__global__ BY_ROWS void layer_norm_grad(const T* g, const T* x, const S* scale,
                                        const Wide<T>* means, const Wide<T>* variances, T* dx,
                                        Index rows, Index width, Wide<T> eps) {
  using W = Wide<T>;
  Index n = row_number();
  if (n >= rows) return;
  Row row{width};
  g += n * width, x += n * width;
  W mean = means[n], inverse = rsqrt(variances[n] + eps);
  auto product = [=](W g, W x, W scale) { return g * scale * ((x - mean) * inverse); };
  W slope = row.reduce<Sum>(product, g, x, scale) / width;
  W shift = row.reduce<Sum>([](W g, W scale) { return g * scale; }, g, scale) / width;
  auto gradient = [=](W g, W x, W scale) {
    return inverse * (g * scale - shift - (x - mean) * inverse * slope);
  };
  row.map(dx + n * width, gradient, g, x, scale);
}

template <class T, class S>
__global__ BY_ROWS void rms_norm(const T* x, const S* scale, T* y, Wide<T>* mean_squares,
                                 Index rows, Index width, Wide<T> eps) {
  using W = Wide<T>;
  Index n = row_number();
  if (n >= rows) return;
  Row row{width};
  x += n * width;
  W mean_square = row.reduce<Sum>([](W x) { return x * x; }, x) / width;
  W inverse = rsqrt(mean_square + eps);
  row.map(y + n * width, [=](W x, W scale) { return x * inverse * scale; }, x, scale);
  if (threadIdx.x == 0) mean_squares[n] = mean_square;
}

// As layer_norm_grad, with no mean to take away.
template <class T, class S>
__global__ BY_ROWS void rms_norm_grad(const T* g, const T* x, const S* scale,
                                      const Wide<T>* mean_squares, T* dx, Index rows, Index width,
                                      Wide<T> eps) {
  using W = Wide<T>;
  Index n = row_number();
  if (n >= rows) return;
  Row row{width};
  g += n * width, x += n * width;
  W inverse = rsqrt(mean_squares[n] + eps);
  auto product = [=](W g, W x, W scale) { return g * scale * (x * inverse); };
  W slope = row.reduce<Sum>(product, g, x, scale) / width;
  auto gradient = [=](W g, W x, W scale) { return inverse * (g * scale - x * inverse * slope); };
  row.map(dx + n * width, gradient, g, x, scale);
}

// The gradient of the scale, as `sums` [tiles_down, columns].
template <class T>
__global__ void rms_scale_grad(Tiling tiling, const T* g, const T* x, const Wide<T>* mean_squares,
                               Wide<T>* sums, Wide<T> eps) {
  using W = Wide<T>;
  Tile tile(tiling);
  auto term = [=](W g, W x, W mean_square) { return g * (x * rsqrt(mean_square + eps)); };
  Matrix<T> gs{g, tiling.columns, 1}, xs{x, tiling.columns, 1};
  tile.write(sums, tile.reduce<Sum>(term, gs, xs, Matrix<W>{mean_squares, 1, 0}));
}

// For each tile: its number of rows, and each column's sum and squares about the tile's own mean.
template <class T>
__global__ void tile_moments(Tiling tiling, const T* x, Wide<T>* counts, Wide<T>* sums,
                             Wide<T>* squares) {
  using W = Wide<T>;
  Tile tile(tiling);
  Matrix<T> matrix{x, tiling.columns, 1};
  W count = tile.end - tile.first;
  Pack<W> sum = tile.reduce<Sum>(Itself{}, matrix);
  Pack<W> mean = apply([=](W sum) { return sum / count; }, sum);
  auto square = [](W x, W mean) { return (x - mean) * (x - mean); };
  tile.write(squares, tile.reduce<Sum>(square, matrix, mean));
  tile.write(sums, sum);
  if (tile.column == 0 && threadIdx.y == 0) counts[tile.down] = count;
}

// The squares about the overall mean are those within the tiles, plus those between them.
template <class W>
__global__ void merge_moments(Tiling tiling, const W* counts, const W* sums, const W* squares,
                              W* means, W* variances, W rows) {
  Tile tile(tiling);
  Matrix<W> count{counts, 1, 0}, sum{sums, tiling.columns, 1}, square{squares, tiling.columns, 1};
  auto per_row = [=](W total) { return total / rows; };
  Pack<W> mean = apply(per_row, tile.reduce<Sum>(Itself{}, sum));
  auto about_mean = [](W count, W sum, W square, W mean) {
    W distance = sum / count - mean;
    return square + count * distance * distance;
  };
  tile.write(variances, apply(per_row, tile.reduce<Sum>(about_mean, count, sum, square, mean)));
  tile.write(means, mean);
}

template <class W>
struct Pair {
  W first, second;
};

struct SumOfPairs : Sum {
  template <class P>
  static __device__ P of(P a, P b) { return {a.first + b.first, a.second + b.second}; }
};

// The gradients of the offset and the scale, as `sums` [2, tiles_down, columns].
template <class T>
__global__ void affine_grads(Tiling tiling, const T* g, const T* x, const Wide<T>* means,
                             const Wide<T>* variances, Wide<T>* sums, bool by_row, Wide<T> eps) {
  using W = Wide<T>;
  Tile tile(tiling);
  auto terms = [=](W g, W x, W mean, W variance) {
    return Pair<W>{g, g * ((x - mean) * rsqrt(variance + eps))};
  };
  Pack<Pair<W>> both = tile.reduce<SumOfPairs>(
      terms, Matrix<T>{g, tiling.columns, 1}, Matrix<T>{x, tiling.columns, 1},
      Matrix<W>{means, by_row, !by_row}, Matrix<W>{variances, by_row, !by_row});
  tile.write(sums, apply([](Pair<W> p) { return p.first; }, both));
  sums += tiling.tiles_down * tiling.columns;
  tile.write(sums, apply([](Pair<W> p) { return p.second; }, both));
}

template <class T>
__global__ BY_ROWS void shrink_rows(const T* x, T* y, Wide<T>* factors, Index rows, Index width) {
  using W = Wide<T>;
  Index n = row_number();
  if (n >= rows) return;
  Row row{width};
  x += n * width;
  W peak = row.reduce<Max>([](W x) { return x < 0 ? -x : x; }, x);
  constexpr W most = W(sizeof(W) == 8 ? 0x1p1022 : 0x1p126);  // as which a NaN counts too
  int exponent;
  frexp(peak < most ? peak : most, &exponent);
  W factor = exponent > 33 ? ldexp(W(1), 33 - exponent) : W(1);
  row.map(y + n * width, [=](W x) { return x * factor; }, x);
  if (!threadIdx.x) factors[n] = factor;
}

template <class T>
__global__ BY_ROWS void shrink_rows_grad(const T* g, const Wide<T>* factors, T* dx, Index rows,
                                         Index width) {
  Index n = row_number();
  if (n >= rows) return;
  Wide<T> factor = factors[n];
  Row{width}.map(dx + n * width, [=](Wide<T> g) { return g * factor; }, g + n * width);
}
