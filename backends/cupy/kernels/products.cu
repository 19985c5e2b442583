// The matrix products that cuBLAS doesn't have: of integers, and of signs packed as bits.

// x is [matrices, rows, depth], y is [matrices, depth, columns], and z has `count` elements.
template <class T>
__global__ void integer_matmul(const T* x, const T* y, T* z, Index count, Index rows, Index depth,
                               Index columns) {
  Index me = thread_number(), row = me;
  if (me >= count) return;
  Index column = pop_digit(row, columns);
  x += row * depth, y += quotient(row, rows) * depth * columns + column;
  T total = 0;
  for (Index k = 0; k < depth; k++)
    total = Sum::of(total, T(wrapping(x[k]) * wrapping(y[k * columns])));
  z[me] = total;
}

// x is [rows, size], and a thread makes one of the `count` bytes of y [rows, ceil(size / 8)].
__global__ void pack_bits(const bool* x, unsigned char* y, Index count, Index size) {
  Index me = thread_number(), row = me;
  if (me >= count) return;
  Index first = 8 * pop_digit(row, (size + 7) / 8);
  unsigned byte = 0;
#pragma unroll
  for (int bit = 0; bit < 8; bit += PACK) {
    int left = pack_size(size - first - bit);
    if (!left) break;
    Pack<bool> flags = load(x + row * size + first + bit, left);
    FOR_PACK(i) byte |= (i < left && flags.at[i]) << (bit + i);
  }
  y[me] = byte;
}

// Rows of `size` bits start `spacing` bits apart. Each moves to whole words, with spare bits clear.
__global__ void align_bits(const unsigned char* bytes, unsigned* words, Index count, Index size,
                           Index spacing) {
  Index me = thread_number(), row = me;
  if (me >= count) return;
  Index first = 32 * pop_digit(row, (size + 31) / 32), start = row * spacing + first;
  int bits = Min::of<Index>(size - first, 32), shift = start % 8;
  unsigned long long gathered = 0;
  for (int i = 0; 8 * i < shift + bits; i++)
    gathered |= (unsigned long long)bytes[start / 8 + i] << 8 * i;
  words[me] = gathered >> shift & ((1ull << bits) - 1);
}

// A block of SIDE x SIDE threads makes a TILE x TILE square of y [groups, rows, columns], from
// x [groups, rows, words] and w [groups, columns, words], taking SIDE words at a time.
constexpr int SIDE = 16, TILE = SIDE * PACK;

__global__ void xnor_matmul(const unsigned* x, const unsigned* w, int* y, Index rows, Index columns,
                            Index words, int size) {
  __shared__ unsigned xs[TILE][SIDE + 1], ws[TILE][SIDE + 1];  // + 1 avoids bank conflicts
  Index group = blockIdx.x;
  Index left = pop_digit(group, (columns + TILE - 1) / TILE) * TILE;
  Index top = pop_digit(group, (rows + TILE - 1) / TILE) * TILE;
  x += group * rows * words, w += group * columns * words, y += group * rows * columns;
  int across = threadIdx.x, down = threadIdx.y, differences[PACK][PACK] = {};
  for (Index word = across; word - across < words; word += SIDE) {
    FOR_PACK(i) {
      int line = down + i * SIDE;
      Index row = top + line, column = left + line;
      xs[line][across] = word < words && row < rows ? x[row * words + word] : 0;
      ws[line][across] = word < words && column < columns ? w[column * words + word] : 0;
    }
    __syncthreads();
    for (int k = 0; k < SIDE; k++)
      FOR_PACK(i) FOR_PACK(j)
        differences[i][j] += __popc(xs[down + i * SIDE][k] ^ ws[across + j * SIDE][k]);
    __syncthreads();
  }
  FOR_PACK(i) FOR_PACK(j) {
    Index row = top + down + i * SIDE, column = left + across + j * SIDE;
    if (row < rows && column < columns) y[row * columns + column] = size - 2 * differences[i][j];
  }
}
