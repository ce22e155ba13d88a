"""What the drivers return."""

import warnings
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from numpy.typing import ArrayLike

from .. import __version__
from .._core.units import extent_of
from .._families.foreign import has_function
from .._files.codec import encode, posterior_to_tree
from .._files.schema import RESULT, listed
from .._predict.curve_features import Link, feature_tables
from .._predict.lasting import Lasting
from .._predict.local_scale import median_and_spread
from .._runtime.diagnosis import Diagnosis
from .._runtime.files import FilePath, write_tree
from .._runtime.listed import Listed
from .draw_tables import summary_html
from .groups import axes_of
from .judging import diagnosis_of
from .record import FitRecord, choose_function

if TYPE_CHECKING:
    from pandas import DataFrame


class Result(FitRecord, Listed):
    """What ``run_map``, ``run_svi`` and ``run_nuts`` return.

    Attributes:
        method: "map", "svi", "nuts", or "jump" where a number of basis functions was sampled too.
        samples: Site values with the draws along the first dimension, chain after chain, ready for
            ``Predictive(model, result.samples)``. MAP has one draw. The user's own deterministic sites are
            left to ``to_arviz``, since ``Predictive`` would hold them fixed.
        params: The values of the model's ``pyro.param`` sites. Pyro's parameter store does not get them, so
            predict with ``Predictive(pyro.poutine.substitute(model, result.params), result.samples)``.
        num_chains: 1 for MAP and SVI.
        losses: The negative log joint density (MAP) or ELBO (SVI) at each iteration; empty for NUTS.
        converged: Whether MAP or SVI met its stopping rule; None for NUTS, which ``diagnose`` judges.
        engine: "native" if the model's density ran as machine code, or "torch".
        pareto_k: For SVI: the tail shape of the guide's importance ratios. If the guide passed its test, the
            draws were corrected by them.
        stats: For NUTS and jumps: the sampler's statistics, each (chains, draws).
        interrupted: Whether you stopped the run, so that it has fewer draws than you asked for.
    """

    _documented = (
        *("method", "samples", "params", "num_chains", "losses", "converged", "engine", "pareto_k", "stats"),
        *("interrupted", "basis_table", "feature_table", "local_lengthscale", "save"),
    )

    @property
    def pareto_k(self) -> float | None:
        return None if self.guide_test is None else self.guide_test.pareto_k

    def basis_table(self, name: str | None = None, min_probability: float = 0.5) -> "DataFrame":
        """A row for each basis function that lasts across the draws, of the function with this ``name``.

        Where their number was sampled, those are the ones found again in a share of at least ``min_probability``
        of the draws. That share is the column "probability". The others are medians over those draws, in your
        units: "center"; "sigma", a variance, with its 90% interval; the same as a standard deviation, "width", and
        as a full width at half maximum, "fwhm"; and "height". Each has a "_std", half its central 68% interval.
        With several inputs or outputs, their names follow in brackets. "r_hat" is the worst of the row.

        These are building blocks, on the scale that the table names, such as that of the log rate. For how wide a
        feature of the curve is, see ``feature_table``.
        """
        from pandas import concat

        _check_probability(min_probability)
        posterior = self.function(name)
        if posterior.varies or (posterior.sines and len(posterior.parts()) == 1):
            table = Lasting.of(posterior.bases, self.num_chains, min_probability).table()
        elif not posterior.family.is_single:
            parts = {
                prefix.rstrip("."): Lasting.of(part, self.num_chains).table()
                for prefix, _, part in posterior.parts()
            }
            if not parts:
                raise ValueError("No part of this kernel has basis functions with centers.")
            table = concat(parts, names=["part"])
        else:
            table = Lasting.of(posterior, self.num_chains, min_probability).table()
        return table.rename_axis(columns=f"on the scale of {self._scale_of(name)}")

    def feature_table(
        self,
        X: ArrayLike | None = None,
        *,
        name: str | None = None,
        link: Link | None = None,
        min_probability: float = 0.5,
        return_draws: bool = False,
    ) -> Any:
        """For one input: a row for each peak and dip of the whole curve of the function with this ``name``.

        They are found in each draw, and listed if they are in a share of at least ``min_probability`` of the
        draws, which is the column "probability". "height" is above the curve around the feature, and negative for
        a dip. "fwhm" is the full width at half of that, "center" is the place of the top, and "area" lies between
        the curve and the level that the height is measured from. Each is a median, and has a "_std", half its
        central 68% interval, and a 90% interval. With several outputs, the index begins with those.

        ``link`` takes the draws of f, a tensor (draws, n), to the scale of the response, as ``torch.exp`` does. A
        ``MultiscaleModel`` needs none. The range is that of the training rows, or of ``X`` (n, 1).
        ``return_draws`` adds a second table, with the four values in each draw, indexed by feature and draw.
        """
        _check_probability(min_probability)
        posterior = self.function(name)
        if posterior.n_features != 1:
            raise ValueError(f"feature_table is for one input, and the function has {posterior.n_features}.")
        extent = posterior.extent if X is None else extent_of(posterior.read(X))
        if extent is None or not extent[0] < extent[1]:
            raise ValueError("feature_table needs a range to look in. Pass X, with at least two different values.")
        table, draws = feature_tables(posterior, extent, link, min_probability)
        function = choose_function(name, self.each_function())
        scale = "the response" if link or not function else repr(function)
        table = table.rename_axis(columns=f"on the scale of {scale}")
        return (table, draws) if return_draws else table

    def _scale_of(self, name: str | None) -> str:
        """What the values of a function are, in words."""
        function = choose_function(name, self.each_function())
        return repr(function) if function else self.posterior.likelihood.function_scale_name

    def local_lengthscale(self, X: ArrayLike, name: str | None = None, return_std: bool = False) -> Any:
        """How far the function with this ``name`` runs along each input before it bends, near the rows ``X``.

        It is an array (n, d) of posterior medians. ``return_std`` adds half their central 68% intervals.
        """
        posterior = self.function(name)
        estimates = median_and_spread(posterior, posterior.read(X).detach()).cpu().numpy()
        return tuple(estimates) if return_std else estimates[0]

    def save(self, path: FilePath) -> None:
        """Write the draws and their diagnosis to one file at ``path``, which ``load`` reads.

        It holds neither the model nor its data, so its ArviZ data have only the draws and their statistics. For
        the rest, pass those again: ``to_arviz(result, X, y, model=model)``.
        """
        posteriors = {name: posterior_to_tree(posterior) for name, posterior in self.posteriors.items()}
        if lost := [
            name
            for name, tree in posteriors.items()
            if tree["likelihood"] == "own" or has_function(tree["family"].kernel)
        ]:
            warnings.warn(
                f"The function {lost[0]!r} uses code of your own, which a file does not hold. Its draws are "
                "saved, but cannot be plotted from the file.",
                stacklevel=2,
            )
        axes = {name: [(dim, list(places)) for dim, places in dims] for name, dims in axes_of(self).items()}
        fields = listed(self, RESULT) | {"diagnosis": self.judged()}
        fields["sites"] = {"latent": self.latent_names, "deterministic": self.deterministic_names, "axes": axes}
        kept = {name: tree for name, tree in posteriors.items() if name not in lost}
        write_tree(path, "model", encode({"version": __version__, "result": fields, "posteriors": kept}))

    def judged(self) -> Diagnosis:
        if self.diagnosis is None:
            self.diagnosis = diagnosis_of(self)
        return self.diagnosis

    def _repr_html_(self) -> str:
        return summary_html(f"Result of run_{self.method}", self.judged(), self.draws, self.each_function())

    def __repr__(self) -> str:
        size = f"{self.num_chains} chain(s) of {self.n_draws // self.num_chains} draw(s)"
        return f"Result({self.method!r}, {size}, sites {list(self.samples)})"


def _check_probability(min_probability: float) -> None:
    if not 0 < min_probability <= 1:
        raise ValueError(f"min_probability must be above 0 and at most 1; got {min_probability!r}.")


@runtime_checkable
class HoldsResult(Protocol):
    """A fitted estimator."""

    def __msgp_result__(self, with_model: bool) -> Result:
        """Its fit. That has a model to run only on request, and if the estimator has kept its rows."""
