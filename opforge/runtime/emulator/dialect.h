// The keywords, types and intrinsics that kernels of both vendors use, on the host.

#define __global__
#define __device__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define threadIdx of_emu::thread
#define blockIdx of_emu::block
#define blockDim of_emu::block_size
#define gridDim of_emu::grid_size
#define OF_DYNAMIC_SHARED(name) unsigned char* const name = of_emu::dynamic_shared

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

// Declared here because <math.h> would triple the time to compile.
extern "C" {
float fabsf(float), floorf(float), ceilf(float), rintf(float), sqrtf(float), cbrtf(float);
float expf(float), exp2f(float), logf(float), log2f(float), log1pf(float), tanhf(float);
float erff(float), powf(float, float), fmodf(float, float), fmaxf(float, float);
float fminf(float, float), copysignf(float, float), ldexpf(float, int), fmaf(float, float, float);
float sinf(float), cosf(float), atan2f(float, float), expm1f(float);
}
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }

// What the hardware approximates.
inline float of_emu_normal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0.0f, x) : x; }
inline float of_fast_exp2(float x) { return of_emu_normal(exp2f(x)); }
inline float of_fast_log2(float x) { return log2f(of_emu_normal(x)); }
inline float of_fast_inverse(float x) { return of_emu_normal(1.0f / of_emu_normal(x)); }
inline float of_fast_sin(float x) { return sinf(x); }
inline float of_fast_cos(float x) { return cosf(x); }
inline float of_fast_tanh(float x) { return tanhf(x); }

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (1ULL * high << 32 | low) >> by % 32; }

inline void __threadfence() {}
inline void __threadfence_system() {}

// A GPU faults on a misaligned access, so the emulator must not let one pass.
template <class T> T* of_emu_aligned(T* p) {
  if (reinterpret_cast<unsigned long>(p) % sizeof(T)) __builtin_trap();
  return p;
}

template <class T, class U> T atomicExch(T* p, U x) { const T old = *p; *p = x; return old; }
template <class T> T atomicCAS(T* p, T expected, T x) { return atomicExch(p, *p == expected ? x : *p); }
template <class T, class U> T atomicAdd(T* p, U x) { return atomicExch(p, *p + x); }
inline unsigned atomicInc(unsigned* p, unsigned last) { return atomicExch(p, *p < last ? *p + 1 : 0); }
template <class T, class U> T atomicOr(T* p, U x) { return atomicExch(p, *p | x); }
template <class T, class U> T atomicMax(T* p, U x) { return atomicExch(p, *p > T(x) ? *p : T(x)); }
template <class T, class U> T atomicMin(T* p, U x) { return atomicExch(p, *p < T(x) ? *p : T(x)); }
