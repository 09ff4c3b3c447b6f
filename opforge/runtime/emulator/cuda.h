// CUDA's intrinsics, and the prelude's PTX, on the host.

inline void __syncthreads() { of_emu::wait(of_emu::AT_BLOCK); }
inline void __syncwarp() { of_emu::wait(of_emu::AT_WAVE); }
inline int __syncthreads_or(int vote) {
  static int any;
  any = 0;
  __syncthreads();
  any |= vote != 0;
  __syncthreads();
  const int result = any;
  __syncthreads();
  return result;
}

template <class T> T __shfl_sync(unsigned, T x, int lane) { return of_emu::shuffle(x, lane & 31); }
template <class T> T __shfl_xor_sync(unsigned, T x, int mask) {
  return of_emu::shuffle(x, of_emu::lane ^ mask);
}
template <class T> T __shfl_up_sync(unsigned, T x, int by) {
  return of_emu::shuffle(x, of_emu::lane - (of_emu::lane < by ? 0 : by));
}
inline unsigned __ballot_sync(unsigned, bool vote) { return of_emu::ballot(vote); }
inline unsigned of_lanes_agreeing(int x) { return __ballot_sync(~0u, x) ^ (x ? 0 : ~0u); }

template <class T> T __ldg(const T* p) { return *of_emu_aligned(p); }
template <class T> T __ldcs(const T* p) { return *of_emu_aligned(p); }
template <class T> T __ldcg(const T* p) { return *of_emu_aligned(p); }
template <class T> void __stcs(T* p, T x) { *of_emu_aligned(p) = x; }
template <class T> T* of_advance(T* p, unsigned index, unsigned stride) {
  return p + static_cast<unsigned long long>(index) * stride;
}
inline float of_exact_fma(float a, float b, float c) { return fmaf(a, b, c); }
inline void of_prefetch(const void*) {}

inline float of_quick_div(float a, float b) { return a / b; }
inline float of_quick_sqrt(float a) { return sqrtf(a); }
inline float of_max(float a, float b) { return a > b || a != a ? a : b; }
inline float of_min(float a, float b) { return a < b || a != a ? a : b; }
