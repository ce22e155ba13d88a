"""Which of an estimator's settings go together, and the defaults that depend on the others."""

from typing import Any

from .._inference.search import SAMPLE
from .._math.catalog import as_kernel
from .._math.cells import some_rows
from .._math.rows import Rows
from .._numpy.arguments import one_of
from .._numpy.tables import Names
from .._pyro.likelihoods import Likelihood, find_likelihood
from .._pyro.sites import check_keys
from .inputs import find_device
from .recipe import Recipe, is_exact


def read_recipe(options: dict[str, Any], method: str, rows: Rows, names: Names, likelihood: Any) -> Recipe:
    """``options`` are the estimator's parameters, and ``method`` its checked ``inference``."""
    _check(options, method, rows, find_likelihood(likelihood))
    priors, collapsed = check_keys(options["priors"], (), more=True), None
    if method == "map":
        # One point has no labels to keep apart, and centers that are free to go anywhere fit better.
        priors.setdefault("centers", "exchangeable")
        collapsed = "weights" not in priors
    elif method == "svi" and options["batch_size"] is not None:
        collapsed = False
    kernel = options["kernel"]
    if not isinstance(kernel, str):
        kernel = as_kernel(kernel, rows.X[some_rows(rows.X, SAMPLE)].to(find_device(options["device"])))
    return Recipe(kernel, options["basis"], likelihood, priors, options["centers"], collapsed, names)


def _check(options: dict[str, Any], method: str, rows: Rows, likelihood: Likelihood) -> None:
    exact, grow = is_exact(options["basis"]), isinstance(options["n_basis"], str)
    if grow:
        one_of("n_basis", options["n_basis"], ["auto"])
    if grow and (method != "map" or exact or options["centers"] is not None):
        raise ValueError(
            "n_basis='auto' needs inference='map', and centers that are left to the fit. To sample, pass that "
            "fit's n_basis_, or compare sizes by LOO."
        )
    plain = method == "map" and likelihood.name == "gaussian"
    if rows.team.size > 1 and (not plain or grow or exact or isinstance(options["centers"], str)):
        raise ValueError("distributed=True needs MAP, Gaussian noise, a number for n_basis, and a sparse basis.")
    if exact and likelihood.name != "gaussian":
        raise ValueError("basis='exact' needs the Gaussian likelihood.")
    likelihood.check_known_std(rows.known_std)
    likelihood.check(rows.y)
