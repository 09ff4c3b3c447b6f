// mma.sync and cp.async, in software.

namespace of_emu {

// The operands of one lane, as the instruction's registers hold them.
struct Fragments { unsigned a[4], b[2]; };

template <class T> float element(unsigned word, int index) {
  const T x = {decltype(T::bits)(word >> 8 * sizeof(T) * index)};
  return decode(format(&x), x.bits);
}

}  // namespace of_emu

// Lane l holds row l / 4 of A in registers 0 and 2, row l / 4 + 8 in 1 and 3, and column l / 4 of
// B. Along k, the four lanes of a row take turns with one register each.
template <class A, class B> void of_mma(A, B, float (&d)[4], uint4 a, uint2 b) {
  using namespace of_emu;
  constexpr int EACH = 4 / sizeof(A), DEPTH = 8 * EACH;
  static float rows[16][DEPTH], columns[8][DEPTH];
  const int lane = of_emu_lane();
  const Fragments mine = {{a.x, a.y, a.z, a.w}, {b.x, b.y}};
  wait(AT_WAVE);
  for (int half = 0; half < 2; ++half)
    for (int i = 0; i < EACH; ++i) {
      const int k = (4 * half + lane % 4) * EACH + i;
      rows[lane / 4][k] = element<A>(mine.a[2 * half], i);
      rows[lane / 4 + 8][k] = element<A>(mine.a[2 * half + 1], i);
      columns[lane / 4][k] = element<B>(mine.b[half], i);
    }
  wait(AT_WAVE);
  for (int i = 0; i < 4; ++i) {
    double sum = d[i];
    for (int k = 0; k < DEPTH; ++k)
      sum += rows[lane / 4 + i / 2 * 8][k] * columns[lane % 4 * 2 + i % 2][k];
    d[i] = sum;
  }
}

inline void of_copy_async(void* to, const void* from, bool inside) {
  const uint4 bytes = inside ? *of_emu_aligned(static_cast<const uint4*>(from)) : uint4{};
  *of_emu_aligned(static_cast<uint4*>(to)) = bytes;
}
inline void of_commit_copies() {}
template <int PENDING> void of_await_copies() {}
