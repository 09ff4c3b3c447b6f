// The matrix instructions, in software. Each is D = A B + D, shared among the lanes of a wave.

namespace of_emu {

constexpr int ROOM = 128 + 4;  // For the greatest depth, and so that rows fall in different cache sets.
static struct { float rows[16][ROOM], columns[16][ROOM]; } operands[2];

// The value of each code of an FP8 format. No two of those have one bias.
static const float* values_of(const Format& f) {
  static float tables[17][256];
  float* values = tables[f.bias];
  if (!values[1])
    for (int code = 0; code < 256; ++code) values[code] = decode(f, code);
  return values;
}

static float element(const Format& f, unsigned word, int index) {
  return f.width == 8 ? values_of(f)[word >> 8 * index & 255] : decode(f, word >> 16 * index);
}

// Adds four products of a row and a column, side by side since each sum is a long chain.
static inline void accumulate(float* d, const float* const (&x)[4], const float* const (&y)[4], int depth) {
  double d0 = d[0], d1 = d[1], d2 = d[2], d3 = d[3];
  for (int k = 0; k < depth; ++k)
    d0 += x[0][k] * y[0][k], d1 += x[1][k] * y[1][k], d2 += x[2][k] * y[2][k], d3 += x[3][k] * y[3][k];
  d[0] = d0, d[1] = d1, d[2] = d2, d[3] = d3;
}

// Of 16 by 8. Lane l holds row l / 4 of A in registers 0 and 2, row l / 4 + 8 in 1 and 3, and column
// l / 4 of B. Along k, the four lanes of a row take turns with one register each.
void mma(const Format& a_format, const unsigned* a, const Format& b_format, const unsigned* b, float* d) {
  auto& [rows, columns] = operands[parity];
  const int each = 32 / a_format.width;
  float *upper = rows[lane / 4], *lower = rows[lane / 4 + 8];
  for (int half = 0; half < 2; ++half)
    for (int i = 0; i < each; ++i) {
      const int k = (4 * half + lane % 4) * each + i;
      upper[k] = element(a_format, a[2 * half], i);
      lower[k] = element(a_format, a[2 * half + 1], i);
      columns[lane / 4][k] = element(b_format, b[half], i);
    }
  wait(AT_WAVE);
  const float *left = columns[lane % 4 * 2], *right = columns[lane % 4 * 2 + 1];
  accumulate(d, {upper, upper, lower, lower}, {left, right, left, right}, 8 * each);
}

// Of 16 by 16. Lane l holds a part of row l % 16 of A and of that column of B: the four lanes of a
// row take turns along k, with up to 16 bytes each. Its result r is in row l / 16 * 4 + r and
// column l % 16.
void mfma(int depth, const Format& a_format, const void* a, const Format& b_format, const void* b, float* d) {
  auto& [rows, columns] = operands[parity];
  const float *a_values = values_of(a_format), *b_values = values_of(b_format);
  const int bytes = depth / 4, turn = bytes < 16 ? bytes : 16, own = lane % 16, part = lane / 16;
  for (int first = 0; first < bytes; first += turn)
    for (int i = 0; i < turn; ++i) {
      const int k = 4 * first + part * turn + i;
      rows[own][k] = a_values[static_cast<const unsigned char*>(a)[first + i]];
      columns[own][k] = b_values[static_cast<const unsigned char*>(b)[first + i]];
    }
  wait(AT_WAVE);
  const float(*row)[ROOM] = rows + part * 4, *column = columns[own];
  accumulate(d, {row[0], row[1], row[2], row[3]}, {column, column, column, column}, depth);
}

}  // namespace of_emu
