"""What every kernel provides."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from .._core.inputs import as_float
from .._core.parameter import Parameter, Parameterized, one_by_one

LENGTHSCALE = Parameter(
    "lengthscale",
    ("feature",),
    lambda scales: dist.LogNormal(scales.given.abs().log(), 1.5, validate_args=False),
    x_power=1,
    positive=True,
)
VARIANCE = Parameter(
    "variance", (), lambda scales: dist.LogNormal(scales.given.log(), 2.0), y_power=2, positive=True
)


class Kernel(Parameterized):
    """A stationary kernel. To add one, subclass it, write ``correlation``, and call ``register_pair``.

    Values are not checked on construction, which happens at every step of a sampler, but where they are used.

    Args:
        lengthscale: (..., d), in the units of x. A single number is shared by all dimensions.
        variance: (...), in the squared units of the function.
        parameters: The values of any further ones. Each becomes an attribute, and in a model a site. One that
            the class does not declare is a positive number without units, log-normal around the value given.

    Attributes:
        parameters: On the class: its ``Parameter``s. Extend it as ``(*Kernel.parameters, Parameter(...))``.
        priors: On the class: default priors by name, for parameters that need no more declaring than that.

    Example:
        >>> class Exponential(Kernel):
        ...     def correlation(self, x, other):
        ...         return torch.exp(-(torch.cdist(x, other) ** self.power))
        >>> Exponential(2.0, power=1.5).set_params(variance=3.0)
        Exponential(lengthscale=[2.0], variance=3.0, power=1.5)
    """

    parameters: ClassVar[tuple[Parameter, ...]] = (LENGTHSCALE, VARIANCE)
    priors: Mapping[str, Distribution] = {}
    _decays = True
    """Whether the kernel is enough like a Gaussian one to take its starting values from that."""
    _refusal: str | None = None
    """Why the bases that it has no rule with are impossible, and not merely missing."""

    def __init__(self, lengthscale: ArrayLike, variance: ArrayLike = 1.0, **parameters: ArrayLike) -> None:
        self._further = tuple(parameters)
        self._assign({"lengthscale": lengthscale, "variance": variance, **parameters})

    def __call__(self, x: ArrayLike, other: ArrayLike | None = None) -> Tensor:
        """The covariances (..., n, n′) between the rows of ``x`` (..., n, d) and of ``other`` (or ``x``)."""
        x = as_float(x, "x")
        other = x if other is None else as_float(other, "other").to(x)
        if x.ndim < 2 or other.ndim < 2 or x.shape[-1] != other.shape[-1]:
            raise ValueError(f"Inputs must be (..., rows, d); got {tuple(x.shape)} and {tuple(other.shape)}.")
        self._check_features(x.shape[-1])
        return self._covariance(x, other)

    def __repr__(self) -> str:
        values = {name: value.tolist() for name, value in self.get_params().items()} | self._settings()
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in values.items())})"

    def correlation(self, x: Tensor, other: Tensor) -> Tensor:
        """The kernel of unit variance, (n, n′), between ``x`` (n, d) and ``other`` (n′, d) in lengthscales."""
        raise NotImplementedError(f"{type(self).__name__} must define correlation(x, other).")

    def _assign(self, values: Mapping[str, ArrayLike]) -> None:
        self._require_declared(values)
        self.lengthscale = torch.atleast_1d(as_float(values["lengthscale"], "lengthscale"))
        self.variance = as_float(values["variance"], "variance").to(self.lengthscale)
        self._shares_lengthscale = self.lengthscale.shape[-1] == 1
        for parameter in self._declared()[2:]:
            value = as_float(values[parameter.name], parameter.name).to(self.lengthscale)
            setattr(self, parameter.name, torch.atleast_1d(value) if parameter.axes else value)

    def _declared(self) -> tuple[Parameter, ...]:
        if not (self._further or self.priors):
            return type(self).parameters
        known = {parameter.name: parameter for parameter in type(self).parameters}
        declared = (
            known.get(name) or Parameter(name, positive=True)
            for name in ("lengthscale", "variance", *self._further)
        )
        return tuple(
            replace(p, prior=self.priors[p.name], positive=False) if p.name in self.priors else p for p in declared
        )

    def _covariance(self, x: Tensor, other: Tensor) -> Tensor:
        origin, unit = x.detach().mean(-2, keepdim=True), self.lengthscale.to(x)[..., None, :]
        return self.variance.to(x)[..., None, None] * self._correlations(
            (x - origin) / unit, (other - origin) / unit
        )

    def _correlations(self, x: Tensor, other: Tensor) -> Tensor:
        """``correlation`` with batch dimensions."""
        return one_by_one(type(self).correlation, self, x, other)

    def _diagonal(self, x: Tensor) -> Tensor:
        """k(x, x) for each row, broadcastable to (..., n)."""
        return self.variance[..., None]

    @property
    def _is_stationary(self) -> bool:
        return type(self)._diagonal is Kernel._diagonal

    def _settings(self) -> dict[str, Any]:
        """The attributes that are not fitted, such as a Matérn kernel's ν."""
        fitted = {"priors", *self.get_params()}
        return {name: value for name, value in vars(self).items() if name[0] != "_" and name not in fitted}

    def _check_features(self, n_features: int) -> None:
        if self.lengthscale.shape[-1] != n_features and not self._shares_lengthscale:
            raise ValueError(
                f"The kernel is for {self.lengthscale.shape[-1]} input dimension(s), not {n_features}."
            )

    def _check_values(self) -> None:
        for parameter in self._declared():
            value = getattr(self, parameter.name)
            if parameter.positive and not ((value > 0) & value.isfinite()).all():
                raise ValueError(
                    f"The kernel's {parameter.name} must be positive and finite; got {value.tolist()}."
                )


KernelLike = Kernel | Callable[[Tensor, Tensor], Tensor]
"""One of ours, a ``pyro.contrib.gp`` kernel, or a covariance function."""
