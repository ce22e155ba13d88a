"""Progress bars."""

from typing import Any

from tqdm import tqdm

_PATIENCE = 2.0


class _Bar(tqdm):
    # tqdm's monitor thread would outlive the fit.
    monitor_interval = 0


def progress_bar(title: str, total: int, verbose: bool | None) -> Any:
    """Always shown if ``verbose``, never if it is False, and after two seconds if it is None."""
    delay = _PATIENCE if verbose is None else 0
    return _Bar(desc=title, total=total, disable=verbose is not None and not verbose, delay=delay, mininterval=0.5)


def advance(bar: Any, loss: float) -> None:
    bar.set_postfix_str(f"loss {loss:.6g}", refresh=False)
    bar.update()
