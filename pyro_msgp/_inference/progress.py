"""Progress bars, and the user's callback."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor
from tqdm import tqdm

_PATIENCE = 2.0


class _Bar(tqdm):
    # tqdm's monitor thread would outlive the fit.
    monitor_interval = 0


def progress_bar(title: str, total: int | None, verbose: bool | None) -> Any:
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
    _values: Callable[[], dict[str, Tensor]] = field(repr=False)

    @cached_property
    def values(self) -> dict[str, Tensor]:
        return self._values()


Callback = Callable[[Step], Any]


@dataclass
class Monitor:
    """Counts iterations over the stages of one fit, and tells the bar and the callback."""

    bar: Any
    callback: Callback | None = None
    count: int = 0
    stopped: bool = False

    def __post_init__(self) -> None:
        if not (self.callback is None or callable(self.callback)):
            raise TypeError(f"callback must be a function of one argument; got {self.callback!r}.")

    def step(self, loss: float, values: Callable[[], dict[str, Tensor]]) -> bool:
        """Whether to stop."""
        self.count += 1
        self.bar.set_postfix_str(f"loss {loss:.6g}", refresh=False)
        self.bar.update()
        if self.callback is not None and not self.stopped:
            self.stopped = bool(self.callback(Step(self.count, loss, values)))
        return self.stopped
