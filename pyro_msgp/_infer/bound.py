"""What a ``MultiscaleModel`` can tell the drivers beyond any other model: above all, where to start."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._core.dataset import Dataset
from .._core.isolation import PYRO_LOCK, seeded
from .._core.parameter import Values
from .._density.density import BoundModel, LogDensity, Model, Optimizer
from .._model.auto_prior import UNSCORED, AutoPrior
from .._model.function_prior import FunctionPrior
from .._model.kriged import with_sampled_background
from .._model.model import MultiscaleModel
from .._predict.posterior import Posterior
from .._report.findings import in_residuals
from .edges import with_possible_start
from .gauss_newton import GaussNewton
from .linearization import Linearization
from .scoring import Scoring
from .starts import fit_pilot, fresh_starts, needs_pilot, suits_second_order


def bind(model: Model, args: tuple[object, ...], kwargs: Mapping[str, object]) -> BoundModel:
    if isinstance(model, MultiscaleModel):
        data = None if args and isinstance(args[0], Dataset) else model.read(*args, **kwargs)  # type: ignore[arg-type]
        return BoundMultiscale(model if data is None else model.for_inference(data), args, kwargs)
    # A tensor that was made in inference mode cannot be used where gradients are taken.
    args, kwargs = tree_map_only(Tensor, lambda a: a.clone() if a.is_inference() else a, (args, dict(kwargs)))
    return BoundModel(model, args, kwargs)


def log_density(model: Model, *args: object, jacobian: bool = False, **kwargs: object) -> LogDensity:
    """A Pyro model's log joint density over one unconstrained vector, for a method of your own.

    Args:
        model, args, kwargs: The model, which is called as ``model(*args, **kwargs)``.
        jacobian: Whether to include the log Jacobian of the map from the vector to the sites, as a sampler must.

    Returns:
        A ``LogDensity``. Its ``start`` is at or near the medians of the priors.

    Example:
        >>> density = log_density(MultiscaleModel(X, 2), X, y)
        >>> value, gradient = density.value_and_gradient(density.start)
        >>> gradient.shape, density.values(density.start)["centers"].shape
        (torch.Size([7]), torch.Size([2, 1]))
    """
    with PYRO_LOCK, seeded(0):
        density = LogDensity.of(bind(model, args, kwargs).prepared(for_sampling=jacobian), jacobian=jacobian)
        if any(function.is_auto for function in density.functions):
            raise ValueError(UNSCORED)
        return density if density.bound.is_known else with_possible_start(density)


@dataclass(frozen=True)
class BoundMultiscale(BoundModel):
    """Its arguments are X, y and the known noise; or one ``Dataset``, which keeps work between evaluations."""

    model: MultiscaleModel
    scales_itself = True

    @property
    def is_known(self) -> bool:
        return self.model.likelihood.name != "own" and type(self.model) is MultiscaleModel

    @cached_property
    def data(self) -> Dataset:
        given = self.args[0] if self.args else None
        data = given if isinstance(given, Dataset) else self.model.read(*self.args, **self.kwargs)  # type: ignore[arg-type]
        if data is None:
            raise ValueError("A MultiscaleModel needs targets to infer from: pass X and y.")
        return data

    @property
    def is_distributed(self) -> bool:
        return len(self.data) < self.data.count

    @property
    def is_dense(self) -> bool:
        return self.model.background is not None

    def prepared(self, for_sampling: bool) -> BoundModel:
        data = self.data
        if for_sampling:
            self.model.check_sampling()
        if data.X.requires_grad or data.y.requires_grad:
            data = replace(data, X=data.X.detach(), y=data.y.detach())
        # A chain must not depend on the work that another has left. A subclass expects the usual arguments.
        plain = for_sampling or type(self.model) is not MultiscaleModel
        return replace(self, args=data.as_arguments() if plain or self.substitutes else (data,), kwargs={})

    def auto_functions(self) -> list[AutoPrior]:
        if type(self.model) is not MultiscaleModel:
            return super().auto_functions()
        functions = (
            each for each in (self.model.function, *self.model.further.values()) if isinstance(each, AutoPrior)
        )
        return [each.under(each.prefix) for each in functions]

    def prototype(self) -> BoundModel:
        return (
            self._on_few_rows
            if self.model.collapsed and isinstance(self.args[0] if self.args else None, Dataset)
            else self
        )

    def row_counts(self) -> list[int]:
        return super().row_counts() or [len(self.data)]

    def shared(self, z: Tensor) -> Tensor:
        return self.args[0].shared(z) if self.args and isinstance(self.args[0], Dataset) else z

    def starts(self, seed: int) -> list[Values]:
        if not self.model.function.parts[0].n_basis:
            return [{}]
        pilot = fit_pilot(self.model, self.data, seed) if needs_pilot(self.model, self.data) else None
        return fresh_starts(self.model, self.data, pilot, seed)

    def second_order(self, density: LogDensity, always: bool) -> Optimizer | None:
        if self.is_dense:
            return None
        if not (always or self.model.is_plain or self.model.objective == "evidence"):
            return Scoring.of(self.model, self.data, density)
        wanted = always or suits_second_order(self.model, self.data)
        linear = Linearization.of(self.model, self.data, density) if wanted else None
        return None if linear is None else GaussNewton(linear)

    def tolerance(self, n_latent: int, for_sampling: bool) -> float:
        """A parameter gains about half a nat by fitting noise alone, so slow gains across many are overfitting.

        With very many rows the limit is patience: a thousandth of a nat a row changes the error by a thousandth.
        """
        n_rows = self.data.count
        return 2e-4 * n_rows if for_sampling else max(0.01 * n_latent, 1e-3 * n_rows if n_rows > 20_000 else 0)

    def posterior(self, function: FunctionPrior, draws: Values) -> Posterior:
        posterior = function.posterior(draws)
        if function.key is not self.model.function.key:
            return posterior
        posterior, background = self.model.with_likelihood(posterior), self.model.background
        return posterior if background is None else with_sampled_background(posterior, background, self.data)

    def posterior_at(self, latent: Values) -> tuple[Posterior, float] | None:
        return None if self.substitutes else self.model.posterior_at(self.data, latent)

    def findings(self, posteriors: Mapping[str, Posterior]) -> list[str]:
        return in_residuals(self.model, posteriors[""], self.data) if "" in posteriors else []

    def check_minibatches(self) -> None:
        if self.model.collapsed:
            raise ValueError("Minibatches need explicit weights: use MultiscaleModel(..., collapsed=False).")

    @cached_property
    def _on_few_rows(self) -> BoundModel:
        return BoundModel(
            self.model, (self.data.few(16 if self.is_dense else 256, 0, self.model.function.device),)
        )
