// The matrix instructions of CDNA, in software.
// Buffer loads are here too, since they only feed those.

namespace of_emu {

typedef int Words4 __attribute__((vector_size(16)));
typedef int Words8 __attribute__((vector_size(32)));
typedef float Floats4 __attribute__((vector_size(16)));

#if OPFORGE_CDNA >= 3
inline const float* values_of(bool bf8) {
  static float values[2][256];
  if (!values[0][1])
    for (int code = 0; code < 256; ++code) values[0][code] = decode(FP8, code), values[1][code] = decode(BF8, code);
  return values[bf8];
}

// D = A B + C, of 16 by 16 by DEPTH. Lane l holds a part of row l % 16 of A and of that column of
// B: the four lanes of a row take turns along k, with up to 16 bytes each. Its result r is in row
// l / 16 * 4 + r and column l % 16.
template <int DEPTH> Floats4 mfma(const void* a, bool a_bf8, const void* b, bool b_bf8, Floats4 c) {
  constexpr int BYTES = DEPTH / 4, TURN = BYTES < 16 ? BYTES : 16;
  static float matrices[2][2][16][DEPTH];  // A lane may start on the next while others still read.
  auto& [rows, columns] = matrices[lanes[thread.x].exchanges++ & 1];
  const float *a_values = values_of(a_bf8), *b_values = values_of(b_bf8);
  const int lane = of_emu_lane();
  for (int byte = 0; byte < BYTES; ++byte) {
    const int k = (byte / TURN * 4 + lane / 16) * TURN + byte % TURN;
    rows[lane % 16][k] = a_values[static_cast<const unsigned char*>(a)[byte]];
    columns[lane % 16][k] = b_values[static_cast<const unsigned char*>(b)[byte]];
  }
  wait(AT_WAVE);
  const float(*row)[DEPTH] = rows + lane / 16 * 4;
  double d0 = c[0], d1 = c[1], d2 = c[2], d3 = c[3];
  for (int k = 0; k < DEPTH; ++k) {
    const float x = columns[lane % 16][k];
    d0 += row[0][k] * x, d1 += row[1][k] * x, d2 += row[2][k] * x, d3 += row[3][k] * x;
  }
  return Floats4{float(d0), float(d1), float(d2), float(d3)};
}
#endif

}  // namespace of_emu

// Only the plain forms: no broadcast between lanes, and no scales.
#if OPFORGE_CDNA >= 3
#define OF_EMU_MFMA(formats, a_bf8, b_bf8)                                 \
  inline of_emu::Floats4 __builtin_amdgcn_mfma_f32_16x16x32_##formats(     \
      long a, long b, of_emu::Floats4 c, int cbsz, int abid, int blgp) {   \
    if (cbsz | abid | blgp) __builtin_trap();                              \
    return of_emu::mfma<32>(&a, a_bf8, &b, b_bf8, c);                      \
  }
OF_EMU_MFMA(fp8_fp8, false, false)
OF_EMU_MFMA(fp8_bf8, false, true)
OF_EMU_MFMA(bf8_fp8, true, false)
OF_EMU_MFMA(bf8_bf8, true, true)
#endif
#if OPFORGE_CDNA >= 4
inline of_emu::Floats4 __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
    const of_emu::Words8& a, const of_emu::Words8& b, of_emu::Floats4 c, int a_format, int b_format,
    int, int a_scale, int, int b_scale) {
  if ((a_format | b_format) > 1 || a_scale | b_scale) __builtin_trap();
  return of_emu::mfma<128>(&a, a_format, &b, b_format, c);
}
#endif

// A raw descriptor holds 48 bits of address, a stride of 0 and a size in bytes. Each word of a
// load is checked against that size by itself.
inline of_emu::Words4 of_buffer_load(of_emu::Words4 window, unsigned offset, int scalar_offset, int) {
  if (window[1] >> 16 || window[3] != 0x00020000 || scalar_offset) __builtin_trap();
  const unsigned long start = static_cast<unsigned long>(window[1]) << 32 | unsigned(window[0]);
  const int* from = reinterpret_cast<const int*>(of_emu_aligned(reinterpret_cast<const uint4*>(start + offset)));
  of_emu::Words4 words = {};
  for (int i = 0; i < 4; ++i)
    if (offset + 4ul * i + 4 <= unsigned(window[2])) words[i] = from[i];
  return words;
}
template <class T> T of_opaque(T x) { return x; }
