// SciPy's special functions in float64, from CUDA's maths library and the textbooks' series.

// They are too long to repeat for each element of a pack.
#define SPECIAL static __device__ __attribute__((noinline)) double

namespace special {

constexpr double PI = 3.141592653589793, EULER = 0.5772156649015329, ROOT_TWO = 1.4142135623730951;
constexpr double NEGLIGIBLE = 1e-17;  // a term's share of a sum
constexpr double STIRLING = 10;       // from where Stirling's series has all digits

__device__ inline double infinity() { return highest<double>(); }
__device__ inline double not_a_number() { return infinity() * 0; }
__device__ inline bool is_pole(double x) { return x <= 0 && x == floor(x); }  // of gamma

// The sum over n = 0, 1, ... of weight(n) * term(n), where term(n) = ratio(n) * term(n - 1) and
// term(0) = 1. An asymptotic series must be used only where its terms get negligible.
template <class Ratio, class Weight>
__device__ double series(Ratio ratio, Weight weight) {
  double term = 1, total = weight(0.0), added;
  for (double n = 1;; n++) {
    total += added = (term *= ratio(n)) * weight(n);
    if (!(fabs(added) > NEGLIGIBLE * fabs(total))) return total;
  }
}

template <class Ratio>
__device__ double series(Ratio ratio) { return series(ratio, [](double) { return 1.0; }); }

// 1 / (first + top(1) / (bottom(1) + top(2) / (bottom(2) + ...))), by Lentz's method.
template <class Top, class Bottom>
__device__ double continued_fraction(double first, Top top, Bottom bottom) {
  auto nonzero = [](double x) { return x ? x : 1e-300; };
  double value = nonzero(first), above = value, below = 0;
  for (double n = 1; n < 1e6; n++) {
    above = nonzero(bottom(n) + top(n) / above);
    below = 1 / nonzero(bottom(n) + top(n) * below);
    value *= above * below;
    if (!(fabs(above * below - 1) > 3e-16)) return 1 / value;
  }
  return not_a_number();
}

// The sum of f(k) * B(k) over the Bernoulli numbers of k = 2, 4, ..., 16, in that order.
template <class F>
__device__ double with_bernoulli(F f) {
  const double numbers[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6, -3617. / 510};
  double total = 0;
#pragma unroll
  for (int i = 0; i < 8; i++) total += f(2.0 * i + 2) * numbers[i];
  return total;
}

// log(1 + x) - x
SPECIAL log1pmx(double x) {
  if (!(fabs(x) < 0.25)) return log1p(x) - x;
  return -x * x * series([=](double) { return -x; }, [](double n) { return 1 / (n + 2); });
}

SPECIAL xlogy(double x, double y) { return x == 0 && y == y ? 0 : x * log(y); }
SPECIAL xlog1py(double x, double y) { return x == 0 && y == y ? 0 : x * log1p(y); }

// The gamma function and its kin.

SPECIAL gamma(double x) { return tgamma(x); }
SPECIAL gammaln(double x) { return x == -infinity() ? x : lgamma(x); }

SPECIAL gammasgn(double x) {
  if (x >= 0) return copysign(1.0, x);
  return is_pole(x) || x != x ? not_a_number() : fmod(floor(x), 2.0) ? -1 : 1;
}

SPECIAL digamma(double x) {
  if (is_pole(x)) return x ? not_a_number() : -1 / x;
  double total = 0;
  if (x < 0) total = -PI / tan(PI * (x - rint(x))), x = 1 - x;
  for (; x < STIRLING; x++) total -= 1 / x;
  double power = 1, step = 1 / (x * x);
  return total + log(x) - 0.5 / x - with_bernoulli([&](double k) { return (power *= step) * (1 / k); });
}

// The first terms one by one, and the rest by the formula of Euler and Maclaurin.
SPECIAL zeta(double x, double q) {
  if (x == 1) return infinity();
  if (is_pole(q) && !(x < 1)) return infinity();
  if (!(x > 1) || q != q || (q < 0 && x != floor(x))) return not_a_number();
  // For a whole x, the terms from far to the left up to zero mirror those to the right of it.
  double total = 0, near = q - floor(q), from[] = {q < 0 ? near : q, 1 - near, 1 - q};
#pragma unroll 1
  for (int part = 0; part < (q < 0 ? 3 : 1); part++) {
    double at = part == 0 ? from[0] : part == 1 ? from[1] : from[2], sum = 0, term;
    for (; term = pow(at, -x), at < 2 * x + 16 && term > NEGLIGIBLE * sum; at++) sum += term;
    if (at >= 2 * x + 16) {
      double factor = 1 / (x - 1), step = 1 / (at * at);
      auto next = [&](double k) { return factor *= (x + (k - 3)) * (x + (k - 2)) * step * (1 / (k * (k - 1))); };
      sum += pow(at, 1 - x) * (1 / (x - 1) + 0.5 / at + with_bernoulli(next));
    }
    total += part == 0 ? sum : (part == 1) == (fmod(x, 2.0) == 0) ? sum : -sum;
  }
  return total;
}

SPECIAL polygamma(double n, double x) {
  return n == 0 ? digamma(x) : pow(-1.0, n + 1) * gamma(n + 1) * zeta(n + 1, x);
}

// What gammaln(x) has beyond (x - 1/2) log(x) - x + log(2 pi) / 2.
SPECIAL stirling_rest(double x) {
  double power = 1, step = 1 / (x * x);
  return with_bernoulli([&](double k) { return (power *= k > 2 ? step : 1) * (1 / (k * (k - 1))); }) / x;
}

// gammaln(z + m) - gammaln(z), which cancels if z is large.
SPECIAL log_gamma_ratio(double z, double m) {
  if (!(z >= STIRLING && z + m >= STIRLING && z + m < infinity())) return gammaln(z + m) - gammaln(z);
  return (z - 0.5) * log1p(m / z) + m * (log(z + m) - 1) + (stirling_rest(z + m) - stirling_rest(z));
}

SPECIAL poch(double z, double m) {
  if (m == floor(m)) {  // a product, which soon leaves float64's range if it is long
    double product = 1;
    for (double i = 0; i < fabs(m) && product && fabs(product) < infinity(); i++)
      product = m > 0 ? product * (z + i) : product / (z - i - 1);
    return m > 0 && is_pole(z) && z + m > 0 ? 0 : product;
  }
  if (is_pole(z + m) != is_pole(z)) return is_pole(z) ? 0 : infinity();
  return gammasgn(z + m) * gammasgn(z) * exp(log_gamma_ratio(z, m));
}

SPECIAL betaln(double a, double b) {
  double small = fmin(a, b), large = Max::of(a, b);
  if (is_pole(small)) {  // unless a pole of gamma(a + b) cancels it
    if (is_pole(large) || !is_pole(small + large)) return infinity();
    small = 1 - small - large;
  }
  return gammaln(small) - log_gamma_ratio(large, small);
}

// x**a * exp(-x) / gamma(a)
SPECIAL gamma_weight(double a, double x) {
  if (a < STIRLING || x < a / 2) return exp(a * log(x) - x - gammaln(a));
  return sqrt(a / (2 * PI)) * exp(a * log1pmx((x - a) / a) - stirling_rest(a));
}

// The upper incomplete gamma function over x**a * exp(-x), for x of at least a and 1.
SPECIAL upper_fraction(double a, double x) {
  return continued_fraction(x - a + 1, [=](double n) { return n * (a - n); },
                            [=](double n) { return x - a + 1 + 2 * n; });
}

// The share of the gamma distribution that is below x, or above it.
SPECIAL gamma_tail(double a, double x, bool lower) {
  if (!(a >= 0 && x >= 0) || (a == x && (a == 0 || a == infinity()))) return not_a_number();
  if (a == 0 || x == infinity()) return lower;
  if (x == 0 || a == infinity()) return !lower;
  if (a > 1e7) {  // where the series take thousands of terms, Temme's expansion needs one
    double half_square = -log1pmx((x - a) / a), eta = copysign(sqrt(2 * half_square), x - a);
    double first = -1. / 3 + eta * (1. / 12 + eta * (-2. / 135 + eta / 864)), side = lower ? -1 : 1;
    double rest = half_square < 1 ? exp(-a * half_square) / sqrt(2 * PI * a) * first : 0;
    return ::erfc(side * eta * sqrt(a / 2)) / 2 + side * rest;
  }
  if (x > a && x > 1) {
    double upper = gamma_weight(a, x) * upper_fraction(a, x);
    return lower ? 1 - upper : upper;
  }
  if (!lower && a < 1) {  // nearly all may be below x
    double log_factorial = a > 1e-4 ? gammaln(1 + a)
                                    : a * (-EULER + a * (PI * PI / 12 - a * 0.40068563438653143));
    double sum = series([=](double n) { return -x / (n + 1); }, [=](double n) { return 1 / (a + n + 1); });
    double power = a * log(x) - log_factorial;
    return exp(power) * a * x * sum - expm1(power);
  }
  double below = gamma_weight(a, x) / a * series([=](double n) { return x / (a + n); });
  return lower ? below : 1 - below;
}

SPECIAL gammainc(double a, double x) { return gamma_tail(a, x, true); }
SPECIAL gammaincc(double a, double x) { return gamma_tail(a, x, false); }

// By the central differences of refnn/ops/special.py.
SPECIAL gammainc_slope(double a, double x) {
  double step = 1e-3 * Min::of(a, sqrt(a));
  auto tail = [=](int k) { return gamma_tail(a + k * step, x, x < a); };
  auto difference = [=](int k) { return log(tail(k) / tail(-k)) / (2 * k * step); };
  double value = x < a ? tail(0) : -tail(0);
  return fabs(value) < 1e-290 ? 0 : value * (4 * difference(1) - difference(2)) / 3;
}

SPECIAL gamma_quantile_slope(double a, double x) { return -gammainc_slope(a, x) / gamma_weight(a, x); }

// x**a * (1 - x)**b / beta(a, b)
SPECIAL beta_weight(double a, double b, double x) {
  double excess = x * b - (1 - x) * a;
  if (a < STIRLING || b < STIRLING || excess < -a / 2 || excess > b / 2)
    return exp(a * log(x) + b * log1p(-x) - betaln(a, b));
  double rest = stirling_rest(a + b) - stirling_rest(a) - stirling_rest(b);
  return sqrt(a / (a + b) * b / (2 * PI)) * exp(a * log1pmx(excess / a) + b * log1pmx(-excess / b) + rest);
}

SPECIAL betainc(double a, double b, double x) {
  if (!(a >= 0 && b >= 0 && x >= 0 && x <= 1) || (a == b && (a == 0 || a == infinity()))) return not_a_number();
  if (x == 0 || x == 1) return x;
  if (a == 0 || b == infinity()) return 1;
  if (b == 0 || a == infinity()) return 0;
  bool mirrored = x * (a + b + 2) > a + 1;  // the fraction converges to the left of the mean
  double p = mirrored ? b : a, q = mirrored ? a : b, t = mirrored ? 1 - x : x;
  auto top = [=](double n) {
    double m = floor(n / 2);
    return t * (2 * m == n ? m * (q - m) : -(p + m) * (p + q + m)) / ((p + (n - 1)) * (p + n));
  };
  double tail = beta_weight(a, b, x) / p * continued_fraction(1, top, [](double) { return 1.0; });
  return mirrored ? 1 - tail : tail;
}

// Student's CDF. Beyond 1e5 degrees of freedom `df / (df + square)` loses digits, and there two terms
// of Hill's expansion give the normal deviate that has the same tail.
SPECIAL stdtr(double df, double x) {
  if (!(df > 0)) return not_a_number();
  double square = x * x, tails;
  if (df > 1e5) {
    double a = df - 0.5, z = df == infinity() ? fabs(x) : sqrt(a * log1p(square / df));
    if (z < 40) z += z * (z * z + 3) / (48 * a * a);
    tails = ::erfc(z / ROOT_TWO);
  } else if (square < Min::of(df, 1.0)) {
    tails = 1 - betainc(0.5, df / 2, square / (df + square));
  } else {
    tails = betainc(df / 2, 0.5, df / (df + square));
  }
  return x < 0 ? tails / 2 : 1 - tails / 2;
}

// The normal distribution.

SPECIAL erfc(double x) { return ::erfc(x); }

SPECIAL erfcx(double x) {
  if (x > 7) return series([=](double n) { return (0.5 - n) / (x * x); }) / x / sqrt(PI);
  return exp(x * x) * ::erfc(x);
}

SPECIAL dawsn(double x) {
  if (fabs(x) > 7) return series([=](double n) { return (n - 0.5) / (x * x); }) / x / 2;
  return x * exp(-x * x) * series([=](double n) { return x * x / n; }, [](double n) { return 1 / (2 * n + 1); });
}

SPECIAL mills(double x) { return sqrt(2 / PI) / erfcx(-x / ROOT_TWO); }

SPECIAL log_ndtr(double x) {
  return x < -1 ? log(erfcx(-x / ROOT_TWO) / 2) - x * x / 2 : log1p(::erfc(x / ROOT_TWO) / -2);
}

SPECIAL ndtri(double p) {
  double tail = Min::of(p, 1 - p);
  if (!(tail > 0)) return tail == 0 ? copysign(infinity(), p - 0.5) : not_a_number();
  if (tail >= 0.25) return ROOT_TWO * erfinv(2 * p - 1);
  double target = log(tail), x = -sqrt(-2 * target);  // 2 * p - 1 would lose the tail's digits
#pragma unroll 1
  for (int step = 0; step < 7; step++) x -= (log_ndtr(x) - target) / mills(x);  // Newton's method
  return copysign(x, p - 0.5);
}

// Bessel functions, integrals and series.

// exp(-x) * I(x) of the order 0 or 1, for x that isn't negative.
SPECIAL scaled_bessel(double order, double x) {
  if (x < 25) return exp(-x) * (order ? x / 2 : 1) * series([=](double n) { return x * x / (4 * n * (n + order)); });
  return series([=](double n) { return ((n - 0.5) * (n - 0.5) - order) / (2 * n * x); }) / sqrt(x) / sqrt(2 * PI);
}

SPECIAL i0e(double x) { return scaled_bessel(0, fabs(x)); }
SPECIAL i1e(double x) { return copysign(scaled_bessel(1, fabs(x)), x); }
SPECIAL i0(double x) { return exp(fabs(x)) * i0e(x); }
SPECIAL i1(double x) { return exp(fabs(x)) * i1e(x); }

SPECIAL expi(double x) {
  if (fabs(x) > 1000) return x > 0 ? infinity() : -0.0;
  if (x < -1) return -exp(x) * upper_fraction(0, -x);
  if (x > 45) return exp(x) / x * series([=](double n) { return n / x; });
  return EULER + log(fabs(x)) + x * series([=](double n) { return x / (n + 1); }, [](double n) { return 1 / (n + 1); });
}

SPECIAL exp1(double x) { return x < 0 ? not_a_number() : -expi(-x); }

// The dilogarithm of 1 - x. Inverting and reflecting bring its series' argument within a half of 0.
SPECIAL spence(double x) {
  double y = x > 1.5 ? 1 / x : x, w = y < 0.5 ? y : 1 - y;
  if (!(x >= 0 && x < infinity())) return not_a_number();
  double value = w * series([=](double) { return w; }, [](double n) { return 1 / ((n + 1) * (n + 1)); });
  if (y < 0.5) value = PI * PI / 6 - xlogy(log1p(-y), y) - value;
  return x > 1.5 ? -value - log(x) * log(x) / 2 : value;
}

}  // namespace special
