"""The one limit on memory. Work whose size follows from an argument asks here before it starts."""

MAX_NUMBERS = 5 * 10**8
"""4 GB of float64. It is fixed, so that a program that runs on one machine is not refused on another."""


def require_room(numbers: float, **arguments: object) -> None:
    """Refuse work that would hold so many ``numbers``, and name the ``arguments`` that make it so large."""
    if numbers > MAX_NUMBERS:
        given = ", ".join(f"{name}={value}" for name, value in arguments.items())
        raise ValueError(
            f"With {given}, this would take about {8 * numbers / 1e9:.3g} GB of memory, and the limit is "
            f"{8 * MAX_NUMBERS / 1e9:g} GB. Lower {'it' if len(arguments) == 1 else 'one of those'}."
        )
