"""A target as a loss for the optimizer."""

from collections.abc import Sequence

import pyro
import torch
from torch import Tensor

from .target import Target


class Problem:
    """The negative log density as a function of one vector: the sites that may move, and then the parameters."""

    def __init__(self, target: Target, held: Sequence[str], params: Sequence[str], jacobian: bool) -> None:
        self.target, self.jacobian = target, jacobian
        self.free = torch.ones_like(target.start, dtype=torch.bool)
        for name in held:
            self.free[target.blocks[name].part] = False
        self.any_held = bool(held)
        leaves = dict(pyro.get_param_store().named_parameters())
        self.leaves = [leaves[name] for name in params if name in leaves and leaves[name].requires_grad]

    def pack(self, z: Tensor) -> Tensor:
        return torch.cat([z[self.free], *(leaf.detach().reshape(-1).to(z) for leaf in self.leaves)])

    def commit(self, vector: Tensor) -> Tensor:
        """Write the parameters, and return the target's vector."""
        sizes = [leaf.numel() for leaf in self.leaves]
        z, *parts = vector.split([len(vector) - sum(sizes), *sizes])
        with torch.no_grad():
            for leaf, part in zip(self.leaves, parts, strict=True):
                leaf.copy_(part.view(leaf.shape))
        return self.target.start.masked_scatter(self.free, z) if self.any_held else z

    def __call__(self, vector: Tensor) -> Tensor:
        loss = -self.target.log_density(self.commit(vector), jacobian=self.jacobian)
        if not self.leaves:
            return loss
        # Modules read their own tensors, not slices of the vector. This term, worth 0, hands it their gradient.
        grads = torch.autograd.grad(loss, self.leaves, retain_graph=True, materialize_grads=True)
        gradient = torch.cat([grad.reshape(-1).to(vector) for grad in grads])
        return loss + (vector - vector.detach())[-len(gradient) :] @ gradient
