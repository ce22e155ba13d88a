"""Progress bars, the user's callback, and the warning that a run ended too soon."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real

from tqdm import tqdm

from .._core.parameter import Values

_PATIENCE = 2.0
_IS_AUXILIARY = ContextVar("is_auxiliary", default=False)


class _Bar(tqdm):
    # tqdm's monitor thread would outlive the fit.
    monitor_interval = 0


def deadline_after(time_limit: float | None, started: float | None = None) -> float:
    """On the clock of ``time.monotonic``."""
    if time_limit is None:
        return math.inf
    if not (isinstance(time_limit, Real) and time_limit > 0):
        raise ValueError(f"time_limit must be a positive number of seconds, or None; got {time_limit!r}.")
    return (time.monotonic() if started is None else started) + time_limit


def progress_bar(title: str, total: int | None, verbose: bool | None) -> tqdm:
    """Always shown if ``verbose``, never if it is False, and after two seconds if it is None."""
    delay = _PATIENCE if verbose is None else 0
    return _Bar(desc=title, total=total, disable=verbose is not None and not verbose, delay=delay, mininterval=0.5)


@dataclass(frozen=True)
class Step:
    """What a callback is given after each iteration of an optimizer. It may return True to end the fit there.

    Attributes:
        iteration: Counted from 1, over all stages of the fit.
        loss: The present stage's loss. An estimator's is that of the standardized data.
        values: The sites' values, such as "centers" and "sigma". Under SVI they are a draw from the guide.
            They are computed when first read, which must be inside the callback.
    """

    iteration: int
    loss: float
    _values: Callable[[], Values] = field(repr=False)

    @cached_property
    def values(self) -> Values:
        return self._values()


Callback = Callable[[Step], object]


@dataclass
class Monitor:
    """Counts iterations, and tells the bar and the callback. It is a callback too, for a fit of several runs."""

    bar: tqdm | None = None
    callback: Callback | None = None
    convert: Callable[[Values], Values] = dict
    """To the user's units."""
    deadline: float = math.inf
    """On the clock of ``time.monotonic``."""
    count: int = 0
    stopped: bool = False

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise TypeError(f"callback must be a function of one argument; got {self.callback!r}.")

    def __call__(self, step: Step) -> bool:
        return self.step(step.loss, lambda: step.values)

    def step(self, loss: float, values: Callable[[], Values]) -> bool:
        """Whether to stop."""
        self.count += 1
        if self.bar is not None:
            self.bar.set_postfix_str(f"loss {loss:.6g}", refresh=False)
            self.bar.update()
        if self.callback is not None and not self.stopped:
            self.stopped = bool(self.callback(Step(self.count, loss, lambda: self.convert(values()))))
        self.stopped |= time.monotonic() > self.deadline
        return self.stopped

    def warn_if_late(self) -> None:
        if self.stopped and time.monotonic() > self.deadline:
            warnings.warn(
                "time_limit ended the fit early, with the best so far, so its seed will not repeat it.",
                stacklevel=5,
            )


@contextmanager
def without_convergence_warnings() -> Iterator[None]:
    """For runs whose draws the user never sees. A warning filter would act on other threads too."""
    token = _IS_AUXILIARY.set(True)
    try:
        yield
    finally:
        _IS_AUXILIARY.reset(token)


def warn_not_converged(message: str) -> None:
    if _IS_AUXILIARY.get():
        return
    # Importing scikit-learn takes a second, and it is needed only here.
    from sklearn.exceptions import ConvergenceWarning

    warnings.warn(message, ConvergenceWarning, stacklevel=3)
