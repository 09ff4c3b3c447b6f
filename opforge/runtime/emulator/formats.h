// The conversion instructions, in software.

struct of_f16;
struct of_bf16;
struct of_e4m3;
struct of_e5m2;
struct of_e4m3fnuz;
struct of_e5m2fnuz;

namespace of_emu {

struct Format {
  int width, mantissa, bias;
  unsigned largest, nan;  // Codes, without the sign.
  bool saturates;
  bool fnuz = false;  // There is no infinity, and the code of -0 is the only NaN.
};
constexpr Format format(const of_f16*) { return {16, 10, 15, 0x7bff, 0x7fff, false}; }
constexpr Format format(const of_bf16*) { return {16, 7, 127, 0x7f7f, 0x7fff, false}; }
constexpr Format format(const of_e4m3*) { return {8, 3, 7, 0x7e, 0x7f, true}; }
constexpr Format format(const of_e5m2*) { return {8, 2, 15, 0x7b, 0x7f, true}; }
constexpr Format format(const of_e4m3fnuz*) { return {8, 3, 8, 0x7f, 0x80, true, true}; }
constexpr Format format(const of_e5m2fnuz*) { return {8, 2, 16, 0x7f, 0x80, true, true}; }

inline float decode(Format f, unsigned bits) {
  const unsigned sign = 1u << (f.width - 1), code = bits & (sign - 1), one = 1u << f.mantissa;
  if (f.fnuz && bits & sign && !code) return __builtin_nanf("");
  const int exponent = code >> f.mantissa;
  float value = ldexpf((code & (one - 1)) + (exponent ? one : 0),
                       (exponent ? exponent : 1) - f.bias - f.mantissa);
  if (code > f.largest) value = code & (one - 1) ? __builtin_nanf("") : __builtin_inff();
  return bits & sign ? -value : value;
}

inline unsigned encode(Format f, float x, bool nearest) {
  if (x != x) return f.nan;
  const unsigned sign = __float_as_uint(x) >> 31 << (f.width - 1);
  if (fabsf(x) == __builtin_inff()) return sign | (f.largest + !f.saturates);  // Infinity, or NaN.
  int exponent = int(__float_as_uint(x) >> 23 & 0xff) - 127;
  if (exponent < 1 - f.bias) exponent = 1 - f.bias;
  const float steps = ldexpf(fabsf(x), f.mantissa - exponent);
  const unsigned code =
      ((exponent + f.bias - 1) << f.mantissa) + unsigned(nearest ? rintf(steps) : steps);
  if (f.fnuz && !code) return 0;
  return sign | (code <= f.largest ? code : f.largest + (nearest && !f.saturates));
}

inline unsigned encode2(Format f, float a, float b, bool nearest) {
  return encode(f, a, nearest) | encode(f, b, nearest) << f.width;
}

}  // namespace of_emu

template <class T> float of_widen(T x) { return of_emu::decode(of_emu::format(&x), x.bits); }
template <class T> unsigned of_narrow2(T x, float a, float b) {
  return of_emu::encode2(of_emu::format(&x), a, b, true);
}
template <class T> unsigned of_truncate2(T x, float a, float b) {
  return of_emu::encode2(of_emu::format(&x), a, b, false);
}
