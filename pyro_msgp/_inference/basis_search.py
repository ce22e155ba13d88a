"""Centers and widths as one vector, for objectives that hold the kernel fixed and have no priors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .._math.cells import cell_centers
from .._math.span import Span
from .._pyro.layout import Layout
from .starts import greedy_basis
from .target import Values
from .units import Scale


@dataclass(frozen=True)
class BasisCoordinates:
    """The layout is for rows on a ``scale`` at which every lengthscale is 1. Centers are measured from its own."""

    layout: Layout
    scale: Scale

    @property
    def size(self) -> int:
        sites = self.layout.sites
        return sites["centers"].start.numel() + self.layout.may_set_widths() * sites["log_width"].start.numel()

    def starts(self, X: Tensor, y: Tensor, precision: Tensor, seed: int) -> list[Tensor]:
        """The layout's basis and, unless the user gave that, a greedy one for ``y`` (n, k) and a second spread."""
        layout, found = self.layout, [dict[str, Tensor]()]
        if layout.may_place_centers():
            found += [greedy_basis(layout, X, y, precision, layout.kernel, seed)]
            found += [{"centers": cell_centers(X, layout.n_basis, layout.kernel.lengthscale, seed)}]
        return [self._pack(start) for k, start in enumerate(found) if start or not k]

    def span(self, z: Tensor) -> Span:
        kernel, pair = self.layout.kernel, self.layout.pair
        start, log_width = (self.layout.sites[key].start for key in ("centers", "log_width"))
        centers = start + z[: start.numel()].view(start.shape)
        if self.layout.may_set_widths():
            log_width = z[start.numel() : self.size].view(log_width.shape)
        return Span(kernel, pair.basis(kernel, centers, pair.widths(kernel, log_width)))

    @torch.no_grad()
    def values(self, span: Span, white: Tensor, intercept: Tensor) -> Values:
        """As a model would report them, from whitened weights (k, m) and intercepts (k,)."""
        pair, weights = self.layout.pair, span.unwhiten(white)
        values = span.kernel._parameters() | pair.report(span.kernel, getattr(span.basis, pair.width_key))
        values |= {"centers": span.basis.centers, "weights": weights.squeeze(0), "intercept": intercept.squeeze(0)}
        return {name: value.detach().clone() for name, value in values.items()}

    def _pack(self, start: Values) -> Tensor:
        centers, log_width = (start.get(key, self.layout.sites[key].start) for key in ("centers", "log_width"))
        steps = centers - self.layout.sites["centers"].start
        return torch.cat([steps.reshape(-1), log_width.reshape(-1)])[: self.size]
