"""Reproducible draws that leave the global random state as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Pyro draws from torch's global generators alone, so they are borrowed and then restored."""
    # Touching a GPU's generator would start CUDA, even for work on the CPU.
    devices = list(range(torch.cuda.device_count())) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield


def spawn_seeds(random_state: Any, count: int) -> list[int]:
    """Independent seeds from None, an integer, or a NumPy ``Generator`` or ``RandomState``."""
    if isinstance(random_state, np.random.RandomState):
        random_state = random_state.randint(2**31)
    try:
        generator = np.random.default_rng(random_state)
    except (TypeError, ValueError):
        raise ValueError(
            f"random_state must be None, a non-negative integer or a NumPy generator; got {random_state!r}."
        ) from None
    return generator.integers(2**32, size=count).tolist()
