"""A spec of each family that uses most of the language. Each imports `HELPERS`."""

EMBEDDING = """
import helpers (damp)
optimizer rule(lr, beta = 0.9) {
  state v: f32 = 0
  state h[d]: f16 round nearest = 0
  global top = max(row: v) every 10
  read w[d] * (1 - lr * v)
  v' = v + mean(d: g[d]^2)
  h'[d] = beta * h[d] + g[d]
  w'[d] = w[d] - lr * damp(h'[d]) / (1 + top) * (if step > 2 then 1 else 0.5)
}
embedding bags(limit = 1) {
  variant wt in {f16, bf16}
  table w[d]: wt round nearest
  output: f32
  pooled = true
  coef = sample_weight / bag_len
  dy'[d] = min(dy[d], limit)
  update rule
}
"""
GEMM = """
import helpers (damp)
gemm product(alpha = 1, beta = 0) {
  variant y_format in {bf16, f16}
  input a[m, k], w[n, k], u[n, k]: e4m3
  input s[m, k // 128], t[n // 128, k // 128], bias[n]: f32
  output y[m, n]: y_format
  output top[m, n // 64]: f32
  accumulate precise
  p[m, n] = sum(k: a[m, k] * s[m, k // 128] * w[n, k] * t[n // 128, k // 128])
  y[m, n] = alpha * damp(p[m, n]) - beta * bias[n] + sum(k: a[m, k] * u[n, k])
  top[m, n // 64] = max(n: y[m, n])
}
"""
QUANTIZER = """
import helpers (damp)
quantizer narrow(floor_at = 0) {
  variant q_format in {e4m3, e5m2}
  input x[m, n]: f32
  output q[m, n]: q_format
  output s[m]: f32
  s[m] = max(n: abs(x[m, n])) + floor_at + 0.0
  q[m, n] = damp(x[m, n]) / s[m] * 0.1
}
"""
HELPERS = "fn damp(x) = x / (1 + abs(x))\n"
