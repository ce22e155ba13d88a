"""What each of the estimators' settings may be. All are checked at every fit, whether or not it uses them."""

import math
from collections.abc import Callable, Collection
from functools import partial
from numbers import Real

import numpy as np
from sklearn.base import BaseEstimator

from .._core.inputs import find_dtype
from .._density.engine import ENGINES
from .._infer.guides import GUIDES
from .._objectives.gaussian_noise import OBJECTIVES
from .._runtime.checks import one_of, whole_number

Check = Callable[[str, object], object]
"""Takes a setting's name and its value, and raises a ``ValueError`` if that makes no sense."""


def check_options(estimator: BaseEstimator) -> None:
    for name, value in estimator.get_params(deep=False).items():
        if name in _CHECKS:
            _CHECKS[name](name, value)


def _must_be(wanted: str, test: Callable[..., object]) -> Check:
    def check(name: str, value: object) -> None:
        if not test(value):
            raise ValueError(f"{name} must be {wanted}; got {value!r}.")

    return check


def _number(wanted: str, test: Callable[[float], bool]) -> Check:
    return _must_be(wanted, lambda value: isinstance(value, Real) and test(float(value)))


def _choice(choices: Collection[str]) -> Check:
    return partial(one_of, choices=choices)


def _or_none(check: Check) -> Check:
    return lambda name, value: value is None or check(name, value)


_POSITIVE = _number("a positive number", lambda value: 0 < value < math.inf)
_FLAG = _must_be("True or False", lambda value: isinstance(value, int | np.bool_) and value in (0, 1))
_CHECKS: dict[str, Check] = {
    "objective": _choice(("auto", *OBJECTIVES)),
    "inference": _choice(("map", "svi", "nuts", "jump")),
    "engine": _choice(ENGINES),
    "guide": lambda name, value: callable(value) or one_of(name, value, GUIDES),
    **dict.fromkeys(["batch_size", "max_iter", "num_samples"], _or_none(whole_number)),
    **dict.fromkeys(["num_chains", "max_peaks"], whole_number),
    "num_warmup": _or_none(partial(whole_number, minimum=0)),
    "baseline_degree": partial(whole_number, minimum=0),
    "n_jobs": _or_none(_number("an integer other than 0", lambda value: value.is_integer() and value != 0)),
    "target_accept": _or_none(_number("between 0 and 1", lambda value: 0 < value < 1)),
    "min_probability": _number("above 0 and at most 1", lambda value: 0 < value <= 1),
    **dict.fromkeys(["C", "alpha"], _POSITIVE),
    "time_limit": _or_none(_POSITIVE),
    "epsilon": _number("a number that is not negative", lambda value: 0 <= value < math.inf),
    **dict.fromkeys(["warm_start", "distributed", "fit_intercept"], _FLAG),
    "verbose": _or_none(_number("True, False or None", lambda value: value >= 0)),
    "dtype": lambda name, value: find_dtype(value),
}
