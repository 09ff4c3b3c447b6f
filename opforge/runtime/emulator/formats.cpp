// The conversion instructions, in software.

namespace of_emu {

float decode(const Format& f, unsigned bits) {
  const unsigned sign = 1u << (f.width - 1), code = bits & (sign - 1), one = 1u << f.mantissa;
  if (f.fnuz && bits & sign && !code) return __builtin_nanf("");
  const int exponent = code >> f.mantissa;
  // A product, since ldexpf is slow. The step of a subnormal bf16 is beyond a float's exponent.
  const double step = __builtin_bit_cast(double, Bits(1023 + exponent + !exponent - f.bias - f.mantissa) << 52);
  float value = ((code & (one - 1)) + (exponent ? one : 0)) * step;
  if (code > f.largest) value = code & (one - 1) ? __builtin_nanf("") : __builtin_inff();
  return bits & sign ? -value : value;
}

static unsigned encode(const Format& f, float x, bool nearest) {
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

unsigned encode2(const Format& f, float a, float b, bool nearest) {
  return encode(f, a, nearest) | encode(f, b, nearest) << f.width;
}

}  // namespace of_emu
