"""The processes that share a fit, each with some of the rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed


class Team:
    """One process alone."""

    size = 1

    def total(self, local: Tensor) -> Tensor:
        """The sum over the processes. To differentiate it, pass the parameters through ``shared`` first."""
        return local

    def shared(self, parameters: Tensor) -> Tensor:
        return parameters

    def gather(self, local: Any) -> list[Any]:
        """Every process's object, in the order of their ranks."""
        return [local]


class DistributedTeam(Team):
    """The default process group of ``torch.distributed``.

    Every process computes the same loss L(θ, S) from S = Σ Sₚ(θ). Process p finds the gradient
    ∂L/∂θ + size · ∂L/∂S · ∂Sₚ/∂θ, and the mean of those is the whole gradient, to the same bits everywhere.
    """

    def __init__(self) -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            raise ValueError(
                "distributed=True needs a process group. Start the script with torchrun, and call "
                "torch.distributed.init_process_group first; see docs/deployment.md."
            )
        self.size = distributed.get_world_size()

    def total(self, local: Tensor) -> Tensor:
        return _Total.apply(local)

    def shared(self, parameters: Tensor) -> Tensor:
        return _Shared.apply(parameters)

    def everywhere(self, action: Callable[[], Any]) -> Any:
        """Bad input in one process must stop all, or the others would wait for it."""
        try:
            result = action()
        except (TypeError, ValueError) as error:
            self.gather(str(error))
            raise
        for rank, message in enumerate(self.gather(None)):
            if message is not None:
                raise ValueError(f"In process {rank}: {message}")
        return result

    def gather(self, local: Any) -> list[Any]:
        gathered = [None] * self.size
        distributed.all_gather_object(gathered, local)
        return gathered


SOLO = Team()


def _summed(local: Tensor) -> Tensor:
    total = local.detach().clone(memory_format=torch.contiguous_format)
    distributed.all_reduce(total)
    return total


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        return _summed(local)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return distributed.get_world_size() * grads[0]


class _Shared(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parameters: Tensor) -> Tensor:
        return parameters.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return _summed(grads[0]) / distributed.get_world_size()
