// The compiler's builtins for CDNA on the host, each as the instruction set describes it. The HIP
// prelude is written in these, so its own code is what runs.

#define OF_DEVICE inline
#define OF_SPACE(number)

#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_sched_barrier(...)
#define __builtin_amdgcn_sched_group_barrier(...)
#define __builtin_amdgcn_s_setprio(...)
inline void __builtin_amdgcn_s_barrier() { of_emu::wait(of_emu::AT_BLOCK); }
inline void __builtin_amdgcn_wave_barrier() { of_emu::wait(of_emu::AT_WAVE); }
#define __builtin_nontemporal_load(p) (*of_emu_aligned(p))
#define __builtin_nontemporal_store(x, p) (*of_emu_aligned(p) = (x))

// ---- Across lanes ----

inline unsigned long long __builtin_amdgcn_ballot_w64(bool vote) { return of_emu::ballot(vote); }
inline unsigned __builtin_amdgcn_mbcnt_lo(unsigned mask, unsigned base) {
  return base + __popc(mask & ((1ull << of_emu::lane) - 1));
}
inline unsigned __builtin_amdgcn_mbcnt_hi(unsigned mask, unsigned base) {
  return base + __popc(mask & ((1ull << of_emu::lane) - 1) >> 32);
}
inline int __builtin_amdgcn_readfirstlane(int x) { return of_emu::exchange(x)[0]; }
// The lane's number sits in a scalar register, so it is the first lane's that counts.
inline int __builtin_amdgcn_readlane(int x, int lane) {
  const auto given = of_emu::exchange(of_emu::Bits(lane) << 32 | unsigned(x));
  return given[given[0] >> 32 & 63];
}
inline int __builtin_amdgcn_ds_bpermute(int address, int x) {
  return of_emu::exchange(x)[address >> 2 & 63];
}
// Only the mode with masks for and, or and xor, which works within 32 lanes.
inline int __builtin_amdgcn_ds_swizzle(int x, int pattern) {
  if (pattern >> 15) __builtin_trap();
  const int lane = of_emu::lane, from = ((lane & pattern) | pattern >> 5) ^ pattern >> 10;
  return of_emu::exchange(x)[(lane & 32) | (from & 31)];
}

namespace of_emu {

// The lane that a DPP control reads for `lane`, or -1.
inline int dpp_source(int control, int lane) {
  const int row = lane & ~15, within = lane & 15, by = control & 15;
  if (control < 0x100) return (lane & ~3) + (control >> 2 * (lane & 3) & 3);
  if (control > 0x100 && control < 0x110) return within + by < 16 ? lane + by : -1;
  if (control > 0x110 && control < 0x120) return within >= by ? lane - by : -1;
  if (control > 0x120 && control < 0x130) return row + ((within - by) & 15);
  if (control == 0x130) return lane < 63 ? lane + 1 : -1;
  if (control == 0x138) return lane - 1;
  if (control == 0x140) return lane ^ 15;
  if (control == 0x141) return lane ^ 7;
  if (control == 0x142) return row - 1;
  if (control == 0x143) return lane >= 32 ? 31 : -1;
  __builtin_trap();
}

template <class T> struct Two {
  T element[2];
  T operator[](int i) const { return element[i]; }
};

// The upper `width` lanes of each group of the first trade places with the lower of the second.
inline Two<unsigned> trade(unsigned first, unsigned second, int width) {
  const uint2 other = shuffle(uint2{first, second}, lane ^ width);
  if (lane & width) return {{other.y, second}};
  return {{first, other.x}};
}

}  // namespace of_emu

inline int __builtin_amdgcn_update_dpp(int old, int x, int control, int rows, int banks, bool zeros) {
  const auto given = of_emu::exchange(x);
  const int lane = of_emu::lane, from = of_emu::dpp_source(control, lane);
  if (!(rows >> lane / 16 & banks >> lane / 4 % 4 & 1)) return old;
  return from >= 0 ? given[from] : zeros ? 0 : old;
}
#if OPFORGE_CDNA >= 4
inline auto __builtin_amdgcn_permlane16_swap(unsigned a, unsigned b, bool, bool) { return of_emu::trade(a, b, 16); }
inline auto __builtin_amdgcn_permlane32_swap(unsigned a, unsigned b, bool, bool) { return of_emu::trade(a, b, 32); }
#endif

// ---- Arithmetic ----

namespace of_emu {

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }
inline float extreme(float a, float b, bool greatest) {
  if (a != a || b != b) return __builtin_nanf("");
  return (a == b ? !__builtin_signbit(a) : a > b) == greatest ? a : b;
}

}  // namespace of_emu

inline float __builtin_amdgcn_rcpf(float x) { return of_emu::flushed(1.0f / of_emu::flushed(x)); }
inline float __builtin_amdgcn_sqrtf(float x) { return sqrtf(of_emu::flushed(x)); }
inline float __builtin_amdgcn_rsqf(float x) { return 1.0f / __builtin_amdgcn_sqrtf(x); }
// With a NaN among them, this gives the least of the others.
inline float __builtin_amdgcn_fmed3f(float a, float b, float c) {
  if (a != a || b != b || c != c) return fminf(fminf(a, b), c);
  return a < b ? (b < c ? b : a < c ? c : a) : (a < c ? a : b < c ? c : b);
}
#define __builtin_elementwise_maximum(a, b) of_emu::extreme(a, b, true)
#define __builtin_elementwise_minimum(a, b) of_emu::extreme(a, b, false)

// Only selectors from 0 to 7, which pick bytes.
inline unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors) {
  if (selectors & 0xf8f8f8f8) __builtin_trap();
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 32; i += 8) result |= unsigned(bytes >> 8 * (selectors >> i & 7) & 255) << i;
  return result;
}

// ---- Conversions ----

inline unsigned __builtin_amdgcn_cvt_pkrtz(float a, float b) {
  return of_emu::encode2(of_emu::FORMAT<of_f16>, a, b, false);
}

#if OPFORGE_CDNA >= 3
namespace of_emu {

// The same instructions mean FNUZ on CDNA3 and OCP on CDNA4.
#if OPFORGE_CDNA == 3
constexpr Format FP8 = FORMAT<of_e4m3fnuz>, BF8 = FORMAT<of_e5m2fnuz>;
#else
constexpr Format FP8 = FORMAT<of_e4m3>, BF8 = FORMAT<of_e5m2>;
#endif

inline Two<float> unpack(Format f, unsigned x, bool high) {
  return {{decode(f, x >> 16 * high), decode(f, x >> (16 * high + 8))}};
}
inline int pack(Format f, float a, float b, unsigned old, bool high) {
  f.saturates = false;
  const unsigned pair = encode2(f, a, b, true);
  return high ? (old & 0xffff) | pair << 16 : (old & 0xffff0000) | pair;
}

}  // namespace of_emu

inline float __builtin_amdgcn_cvt_f32_fp8(unsigned x, int byte) { return of_emu::decode(of_emu::FP8, x >> 8 * byte); }
inline float __builtin_amdgcn_cvt_f32_bf8(unsigned x, int byte) { return of_emu::decode(of_emu::BF8, x >> 8 * byte); }
inline auto __builtin_amdgcn_cvt_pk_f32_fp8(unsigned x, bool high) { return of_emu::unpack(of_emu::FP8, x, high); }
inline auto __builtin_amdgcn_cvt_pk_f32_bf8(unsigned x, bool high) { return of_emu::unpack(of_emu::BF8, x, high); }
inline int __builtin_amdgcn_cvt_pk_fp8_f32(float a, float b, int old, bool high) {
  return of_emu::pack(of_emu::FP8, a, b, old, high);
}
inline int __builtin_amdgcn_cvt_pk_bf8_f32(float a, float b, int old, bool high) {
  return of_emu::pack(of_emu::BF8, a, b, old, high);
}
#endif
