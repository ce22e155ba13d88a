"""Keeping what serves the package alone out of a notebook's completions."""

from collections.abc import Iterable


class Listed:
    """For a class that users hold and the package's other parts call. ``dir`` shows its documented members."""

    _documented: tuple[str, ...] = ()

    def __dir__(self) -> Iterable[str]:
        return [name for name in super().__dir__() if name.startswith("_") or name in self._documented]
