"""What a ``MultiscaleModel`` remembers of the rows that it was called with.

Pyro's own samplers and guides give no weights where those were integrated out, and ``Predictive`` then calls the
model without its training rows. So the model must know them.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._core.dataset import Dataset


@dataclass(eq=False)
class TrainingData:
    X: Tensor
    """The rows that the model was built on."""
    data: Dataset | None
    is_given: bool
    """Whether the model was built with its targets."""
    is_ambiguous: bool = False
    """Whether it has been called with several data sets."""

    def note(self, data: Dataset) -> bool:
        """Take note of a call, and tell whether its rows have just become the training data.

        Those are the first, or later ones at ``X``. Test rows and minibatches do not replace them.
        """
        known = self.data
        is_known = known is not None and torch.equal(data.y, known.y) and torch.equal(data.X, known.X)
        is_new = not is_known and (known is None or (not self.is_given and torch.equal(data.X, self.X)))
        if not is_known:
            self.is_ambiguous = known is not None
        if is_new:
            known = Dataset(data.X.detach().clone(), data.y.detach().clone())
        if known is not None and (is_known or is_new):
            self.data = replace(known, known_std=data.known_std, weight=data.weight, exposure=data.exposure)
        return is_new

    def behind_samples(self) -> Dataset | None:
        """The rows from which to draw the weights that a posterior sample lacks."""
        if self.is_ambiguous:
            raise ValueError(
                "These samples have no weights, and the model has seen several data sets, so it cannot tell "
                "which one to draw them from. Draw them first, with "
                "samples |= Predictive(model, samples, return_sites=['weights', 'intercept'])(X, y)."
            )
        return self.data
