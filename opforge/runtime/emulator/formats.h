// The storage formats, which formats.cpp converts.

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
template <class T> inline constexpr Format FORMAT = T::has_no_format;
template <> inline constexpr Format FORMAT<of_f16> = {16, 10, 15, 0x7bff, 0x7fff, false};
template <> inline constexpr Format FORMAT<of_bf16> = {16, 7, 127, 0x7f7f, 0x7fff, false};
template <> inline constexpr Format FORMAT<of_e4m3> = {8, 3, 7, 0x7e, 0x7f, true};
template <> inline constexpr Format FORMAT<of_e5m2> = {8, 2, 15, 0x7b, 0x7f, true};
template <> inline constexpr Format FORMAT<of_e4m3fnuz> = {8, 3, 8, 0x7f, 0x80, true, true};
template <> inline constexpr Format FORMAT<of_e5m2fnuz> = {8, 2, 16, 0x7f, 0x80, true, true};

float decode(const Format& f, unsigned bits);
unsigned encode2(const Format& f, float a, float b, bool nearest);

}  // namespace of_emu

template <class T> float of_widen(T x) { return of_emu::decode(of_emu::FORMAT<T>, x.bits); }
template <class T> unsigned of_narrow2(T, float a, float b) {
  return of_emu::encode2(of_emu::FORMAT<T>, a, b, true);
}
template <class T> unsigned of_truncate2(T, float a, float b) {
  return of_emu::encode2(of_emu::FORMAT<T>, a, b, false);
}
