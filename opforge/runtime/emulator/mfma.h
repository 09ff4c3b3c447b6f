// The matrix instructions of CDNA, which matrix.cpp does in software.
// Buffer loads are here too, since they only feed those.

namespace of_emu {

typedef int Words4 __attribute__((vector_size(16)));
typedef int Words8 __attribute__((vector_size(32)));
typedef float Floats4 __attribute__((vector_size(16)));

void mfma(int depth, const Format& a_format, const void* a, const Format& b_format, const void* b,
          float* c);
#if OPFORGE_CDNA >= 3
inline Floats4 mfma(int depth, const void* a, bool a_bf8, const void* b, bool b_bf8, Floats4 c) {
  mfma(depth, a_bf8 ? BF8 : FP8, a, b_bf8 ? BF8 : FP8, b, reinterpret_cast<float*>(&c));
  return c;
}
#endif

}  // namespace of_emu

// Only the plain forms: no broadcast between lanes, and no scales.
#if OPFORGE_CDNA >= 3
#define OF_EMU_MFMA(formats, a_bf8, b_bf8)                                 \
  inline of_emu::Floats4 __builtin_amdgcn_mfma_f32_16x16x32_##formats(     \
      long a, long b, of_emu::Floats4 c, int cbsz, int abid, int blgp) {   \
    if (cbsz | abid | blgp) __builtin_trap();                              \
    return of_emu::mfma(32, &a, a_bf8, &b, b_bf8, c);                      \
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
  return of_emu::mfma(128, &a, a_format, &b, b_format, c);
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
#if OPFORGE_CDNA >= 4
// The address in LDS sits in a scalar register, so it is the first lane's that counts.
inline void of_buffer_load_lds(of_emu::Words4 window, void* to, int bytes, unsigned offset,
                               int scalar_offset, int fixed_offset, int policy) {
  if (bytes != 16 || fixed_offset) __builtin_trap();
  const of_emu::Words4 words = of_buffer_load(window, offset, scalar_offset, policy);
  uint4* const place = of_emu_aligned(of_emu::shuffle(static_cast<uint4*>(to), 0)) + of_emu::lane;
  *place = {};  // For the sanitizer to see.
  of_emu::send(place, &words);
}
#endif
// Only loads to LDS are counted, as if all others had come back already: the least that it waits for.
inline void __builtin_amdgcn_s_waitcnt(int counts) {
  of_emu::land(counts >> 14 << 4 | (counts & 15));
  of_emu::wait(of_emu::AT_WAVE);
}
template <class T> T of_opaque(T x) { return x; }
