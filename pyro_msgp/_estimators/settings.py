"""From an estimator's settings to a ``Spec``: which go together, and the defaults that depend on others."""

import copy
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributions import Distribution, Normal

from .._core.cells import count_distinct
from .._core.dataset import SAMPLE, Dataset, T, with_repeats_grouped
from .._core.inputs import find_device, warn_of_sentinels
from .._core.isolation import spawn_seeds
from .._core.sites import check_keys
from .._families.catalog import Extras, as_kernel, is_single
from .._families.gaussian import GaussianKernel, GaussianRule
from .._families.sines import MAX_INPUTS_OF_SINES
from .._fit.config import ModelConfig, is_exact
from .._fit.search import FEWEST_ROWS, SIZES
from .._fit.spec import Spec
from .._infer.map import MAX_ITER
from .._infer.progress import deadline_after
from .._model.auto_prior import MOST, UpTo
from .._model.background_prior import checked_kernel
from .._model.part_prior import DEFAULT_N_BASIS, Sizes
from .._objectives.gaussian_noise import OBJECTIVES
from .._objectives.likelihoods import (
    CONCENTRATION,
    DF,
    NOISE_PREFIX,
    NOISE_STD,
    Likelihood,
    LikelihoodLike,
    find_likelihood,
)
from .._predict.posterior import N_BASIS, Posterior
from .._rkhs.basis import CENTERS, Basis
from .._rkhs.family import Family
from .._rkhs.features import INTERCEPT, WEIGHTS
from .._rkhs.kernel import Kernel
from .._runtime.checks import as_table, one_of, whole_number
from .tables import on_encoded_columns

_ROWS_EACH = 3
"""Without a background, a file must not hold the rows. With a center for each of 15 rows, 11 stayed on theirs."""


_SAMPLER_OPTIONS = (
    "num_chains",
    "num_samples",
    "num_warmup",
    "target_accept",
    "engine",
    "time_limit",
    "n_jobs",
    "verbose",
)
_OPTIONS = {
    "map": (),
    "svi": ("guide", "batch_size", "max_iter", "num_samples", "verbose"),
    "nuts": _SAMPLER_OPTIONS,
    "jump": _SAMPLER_OPTIONS,
}
"""The settings that each method's driver takes as they are."""


class _Background(NamedTuple):
    of_candidates: Kernel | bool = False
    """Whether the default's candidates are tried, or the kernel that their background is to have."""
    of_model: str | Kernel | None = None
    """That of a fit with one model."""
    is_kriged: bool = False


def resolve(
    settings: Any,
    data: Dataset,
    likelihood: LikelihoodLike,
    noise: str,
    earlier: Posterior | None,
    started: float | None,
) -> tuple[Spec, Dataset]:
    """The spec of the estimator with these ``settings``, and the rows that count.

    Its ``time_limit`` counts from when the fit ``started``, by default now.
    """
    method = one_of("inference", settings.inference, _OPTIONS)
    if method == "nuts" and isinstance(settings.n_basis, str):
        method = "jump"
    seed, later_seed = data.agreed(spawn_seeds(settings.random_state, 2), data.X.device)
    deadline = deadline_after(settings.time_limit, started)
    background = _find_background(settings, method, data, find_likelihood(likelihood))
    rows = _rows_that_count(data, find_likelihood(likelihood), bool(background.of_candidates))
    config, n_basis = _configure(settings, method, rows, likelihood, noise, background, seed)
    spec = Spec(
        method=method,
        config=config,
        n_basis=n_basis,
        asked_size=settings.n_basis,
        objective=one_of("objective", settings.objective, ("auto", *OBJECTIVES)),
        is_exact=is_exact(settings.basis),
        background=background.of_candidates,
        has_own_bases=not _has_default_bases(settings),
        grouped=data.groups is not None,
        earlier=earlier,
        max_iter=whole_number("max_iter", MAX_ITER if settings.max_iter is None else settings.max_iter),
        options={name: value for name in _OPTIONS[method] if (value := getattr(settings, name)) is not None},
        seed=seed,
        later_seed=later_seed,
        device=find_device(settings.device),
        deadline=deadline,
        callback=settings.callback,
        verbose=settings.verbose,
        n_jobs=settings.n_jobs,
    )
    return spec, rows


def _rows_that_count(data: Dataset, likelihood: Likelihood, has_background: bool) -> Dataset:
    data = data if data.weight is None or data.weight.all() else data[data.weight > 0]
    if likelihood.name in ("gaussian", "poisson") and data.exposure is None:
        warn_of_sentinels(data.y[:, None], "y")
    # A background has a place for repeats.
    return data if has_background else with_repeats_grouped(data, likelihood.link == "identity", FEWEST_ROWS)


def _configure(
    settings: Any,
    method: str,
    data: Dataset,
    likelihood: LikelihoodLike,
    noise: str,
    background: _Background,
    seed: int,
) -> tuple[ModelConfig, Sizes]:
    """The model, and its size if that is known. ``settings`` is the estimator."""
    exact, noise_model = is_exact(settings.basis), find_likelihood(likelihood)
    trend, noise = (
        one_of("trend", settings.trend, ("constant", "linear")),
        one_of("noise", noise, ("constant", "varying")),
    )
    is_sum = not is_single(settings.kernel, Extras(trend, None if background.is_kriged else background.of_model))
    grow = isinstance(settings.n_basis, str) and bool(one_of("n_basis", settings.n_basis, ["auto"])) and not is_sum
    if method == "jump":
        if exact or settings.centers is not None or settings.objective.lower() not in ("auto", "evidence"):
            need = "centers that are left to it" if settings.centers is not None else "the objective 'evidence'"
            raise ValueError(f"inference='jump' needs {'a sparse basis' if exact else need}. Use inference='map'.")
        grow = False
    if grow and (method != "map" or exact or settings.centers is not None):
        raise ValueError(
            "n_basis='auto' needs inference='map', 'nuts' or 'jump', and centers that are left to the fit. For "
            "SVI, pass the n_basis_ of such a fit."
        )
    plain = (
        method == "map"
        and noise_model.name == "gaussian"
        and not (grow or exact or isinstance(settings.centers, str))
    )
    if len(data) < data.count and not (plain and noise == "constant" and not is_sum):
        raise ValueError(
            "distributed=True needs MAP, Gaussian noise that is constant, a number for n_basis, one plain "
            "kernel and a sparse basis."
        )
    if exact and noise_model.name != "gaussian":
        raise ValueError("basis='exact' needs the Gaussian likelihood.")
    noise_model.check_known_std(data.known_std)
    noise_model.check_exposure(data.exposure)
    noise_model.check(data.y)

    # The fit keeps these, and must not change when the user's objects do.
    priors = {key: _detached(value) for key, value in check_keys(settings.priors).items()}
    kernel, collapsed = settings.kernel, None
    if not isinstance(kernel, str):
        kernel = copy.copy(as_kernel(kernel, data.few(SAMPLE, 0, find_device(settings.device)).X))
        kernel = on_encoded_columns(kernel, data.encoding) if data.encoding else kernel
    if method == "map":
        # One point has no labels to keep apart, and centers that are free to go anywhere fit better.
        priors.setdefault(CENTERS.name, "exchangeable")
        collapsed = WEIGHTS.name not in priors
        if noise == "varying":
            priors.setdefault(NOISE_PREFIX + CENTERS.name, "exchangeable")
            if NOISE_STD.name in priors or not collapsed:
                raise ValueError(
                    "A MAP fit of varying noise takes no prior for 'noise_std' or 'weights'. Use SVI or NUTS."
                )
    elif method == "svi" and settings.batch_size is not None:
        collapsed = False
    centers = _detached(settings.centers)
    if data.encoding and not data.encoding.is_plain and as_table(centers) is not None:
        centers = data.encoding.filled(data.encoding.read(centers, "centers"))
    config = ModelConfig(
        kernel,
        copy.copy(settings.basis),
        likelihood,
        priors,
        centers,
        collapsed,
        data.names,
        trend,
        noise,
        background=background.of_model,
        kriged=background.is_kriged,
    )
    n_basis = None if isinstance(settings.n_basis, str) else copy.copy(settings.n_basis)
    if method == "jump":
        # Under jumps, a number is a limit.
        return config, UpTo(MOST if n_basis is None else whole_number("n_basis", n_basis))
    n_basis = count_distinct(data.X, SIZES[0]) if grow else n_basis
    free = (
        isinstance(priors.get(CENTERS.name), str)
        and settings.centers is None
        and not isinstance(settings.basis, Basis)
    )
    if (
        n_basis is None
        and method == "map"
        and free
        and not is_sum
        and (noise_model.name == "gaussian" or background.of_candidates)
        and len(data) == data.count
    ):
        # Such a fit may choose its own size, so few rows are no reason for a warning.
        n_basis = count_distinct(data.X, DEFAULT_N_BASIS)
        if settings.background is None:
            n_basis = max(1, count_distinct(data.X, _ROWS_EACH * DEFAULT_N_BASIS) // _ROWS_EACH)
    on_rows = config.with_centers_on_rows(data.X, n_basis, seed)
    return on_rows, n_basis if on_rows is config else None


def _find_background(settings: Any, method: str, data: Dataset, likelihood: Likelihood) -> _Background:
    if (given := settings.background) is None:
        return _Background()
    is_gaussian, objective = likelihood.name == "gaussian", settings.objective.lower()
    is_distributed = getattr(settings, "distributed", False)
    is_map = method == "map" and not is_distributed and (is_gaussian or data.groups is None)
    is_default = is_map and objective == "auto" and _has_default_bases(settings) and likelihood.name != "own"
    if isinstance(given, str):
        one_of("background", given, ["auto"])
        # On two inputs the sines took 2 to 5 times as long, and the chains agreed less than with bases alone.
        # On counts they blurred a faint line: a full width of 7.1 came out as 10.4 ± 2.2.
        is_curve = data.X.shape[1] == 1 and is_gaussian
        if settings.n_basis is None and method == "jump" and is_curve and _leaves_the_bases_open(settings):
            return _Background(of_model="auto")
        return _Background(is_default and settings.n_basis is None)
    if is_distributed:
        raise ValueError("A background needs one process. Use background=None.")
    few = data.few(SAMPLE, 0, find_device(settings.device)).X
    kernel = copy.copy(as_kernel(given, few))
    kernel = on_encoded_columns(kernel, data.encoding) if data.encoding else kernel
    kernel = checked_kernel(kernel, few, data.names)
    if not is_default and data.X.shape[1] <= MAX_INPUTS_OF_SINES:
        return _Background(of_model=kernel)
    needs = {
        "the objective 'evidence', since it is a GP itself": objective in ("auto", "evidence")
        and not is_exact(settings.basis),
        "inference='map', 'svi' or 'nuts', on all rows at once": method != "jump" and settings.batch_size is None,
        "Gaussian noise, or else MAP without groups": is_gaussian or is_map,
    }
    if unmet := [need for need, met in needs.items() if not met and not is_default]:
        raise ValueError(
            f"A background on over {MAX_INPUTS_OF_SINES} inputs needs {unmet[0]}. Use background=None."
        )
    return _Background(kernel) if method == "map" else _Background(of_model=kernel, is_kriged=True)


def _has_default_bases(settings: Any) -> bool:
    """Whether the user has left them alone, but for their number. The noise and the intercept may have priors."""
    names = [each.lower() if isinstance(each, str) else None for each in (settings.kernel, settings.basis)]
    return (names, settings.centers is None) == (["gaussian", "axis"], True) and all(
        key in (NOISE_STD.name, DF.name, CONCENTRATION.name)
        or key.startswith(NOISE_PREFIX)
        or (key == INTERCEPT.name and (isinstance(value, Normal) or not isinstance(value, Distribution)))
        for key, value in check_keys(settings.priors).items()
    )


def _leaves_the_bases_open(settings: Any) -> bool:
    """Whether the user has given neither a kernel nor a prior for the bases."""
    of_bases = Family(GaussianKernel(1.0), GaussianRule()).prior_keys
    is_default = isinstance(settings.kernel, str) and settings.kernel.lower() == "gaussian"
    return is_default and not {*of_bases, N_BASIS} & check_keys(settings.priors).keys()


def _detached(value: T) -> T:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)  # type: ignore[return-value]
