// mma.sync, which matrix.cpp does in software, and cp.async.

namespace of_emu {
void mma(const Format& a_format, const unsigned* a, const Format& b_format, const unsigned* b, float* d);
}

template <class A, class B> void of_mma(A, B, float (&d)[4], uint4 a, uint2 b) {
  of_emu::mma(of_emu::FORMAT<A>, &a.x, of_emu::FORMAT<B>, &b.x, d);
}

inline void of_copy_async(void* to, const void* from, bool inside) {
  const uint4 bytes = inside ? *of_emu_aligned(static_cast<const uint4*>(from)) : uint4{};
  *of_emu_aligned(static_cast<uint4*>(to)) = bytes;
}
inline void of_commit_copies() {}
template <int PENDING> void of_await_copies() {}
