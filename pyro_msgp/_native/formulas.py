"""torch's operations that work entry by entry, as formulas in their arguments a, b, c and so on."""

_SAME_NAME = (
    "exp expm1 log log1p sqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma "
    "floor ceil trunc sigmoid i0"
)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_LOGIC = {"and": "a != 0 and b != 0", "or": "a != 0 or b != 0", "xor": "(a != 0) != (b != 0)", "not": "not a"}

FORMULAS = {
    **{name: f"{name}(a)" for name in _SAME_NAME.split()},
    **{name: f"{name}(a, b)" for name in ("atan2", "hypot", "fmod", "remainder", "floor_divide", "logaddexp")},
    **{f"special_{name}": f"{name}(a)" for name in ("erfcx", "ndtri", "log_ndtr", "i1", "i0e", "i1e")},
    **{name: f"a {sign} b" for name, sign in _COMPARISONS.items()},
    **{f"{kind}_{name}": formula for name, formula in _LOGIC.items() for kind in ("logical", "bitwise")},
    "mul": "a * b",
    "neg": "-a",
    "abs": "fabs(a)",
    "sign": "(a > 0) - (a < 0)",
    "sgn": "(a > 0) - (a < 0)",
    "reciprocal": "1 / a",
    "rsqrt": "1 / sqrt(a)",
    "exp2": "power(2, a)",
    "log2": "log(a) * 1.4426950408889634",
    "log10": "log(a) * 0.4342944819032518",
    "digamma": "psi(a)",
    "igamma": "gammainc(a, b)",
    "igammac": "gammaincc(a, b)",
    "isnan": "a != a",
    "isinf": "fabs(a) == INF",
    "isposinf": "a == INF",
    "isneginf": "a == -INF",
    "maximum": "larger(a, b)",
    "minimum": "smaller(a, b)",
    "clamp_min": "larger(a, b)",
    "clamp_max": "smaller(a, b)",
    "addcmul": "a + d * b * c",
    "addcdiv": "a + d * b / c",
    "lerp": "a + c * (b - a)",
    "xlogy": "0.0 if a == 0 and b == b else a * log(b)",
    "special_xlog1py": "0.0 if a == 0 and b == b else a * log1p(b)",
    "sigmoid_backward": "a * (1 - b) * b",
    "tanh_backward": "a * (1 - b * b)",
    "softplus": "a if a * b > c else softplus(a * b) / b",
    "softplus_backward": "a if b * c > d else a * sigmoid(b * c)",
    "log_sigmoid_backward": "a * sigmoid(-b)",
    "relu": "larger(a, 0)",
    "threshold_backward": "0.0 if b <= c else a",
    "leaky_relu": "a if a > 0 else a * b",
    "leaky_relu_backward": "a if b > 0 else a * c",
    "hardtanh": "smaller(larger(a, b), c)",
    "hardtanh_backward": "0.0 if b <= c or b >= d else a",
    "elu": "a * c if a > 0 else expm1(a * d) * b * c",
    "elu_backward": "a * c if f > 0 else a * d * (f + b * c if e else b * c * exp(f * d))",
    "silu": "a * sigmoid(a)",
    "silu_backward": "a * sigmoid(b) * (1 + b * (1 - sigmoid(b)))",
}

DIVISIONS = {None: "a / b", "trunc": "trunc(a / b)", "floor": "floor_divide(a, b)"}
POWERS = {2: "a * a", 3: "a * a * a", 0.5: "sqrt(a)", -0.5: "1 / sqrt(a)", -1: "1 / a", -2: "1 / (a * a)"}

SCANS = {"sum": "a + b", "max": "larger(a, b)", "min": "smaller(a, b)"}
"""The result so far is a."""
