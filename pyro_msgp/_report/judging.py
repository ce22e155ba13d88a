"""Whether a fit can be trusted: its convergence, and what else speaks against it."""

from collections.abc import Sequence

import torch

from .._core.isolation import isolated
from .._model.auto_prior import AutoPrior
from .._model.function_prior import site_prefix
from .._predict.lasting import PRESENT
from .._runtime.arviz_data import labelled
from .._runtime.diagnosis import Diagnosis, judge_chains, judge_optimizer
from .findings import (
    at_bounds,
    at_the_most,
    funnels,
    held_at_a_point,
    in_background,
    in_basis,
    in_other_units,
    in_quadrature,
    mirror_modes,
    remarks_on,
)
from .groups import axes_of, groups_of
from .record import FitRecord

_FEWEST_FOR_MIRRORS = 30
"""With fewer draws, it cannot be told that a mirror image lies far from them."""


def diagnosis_of(result: FitRecord) -> Diagnosis:
    return convergence_of(result).with_findings(findings_of(result)).with_remarks(remarks_of(result))


def convergence_of(result: FitRecord) -> Diagnosis:
    if result.method in ("map", "svi"):
        return judge_optimizer(result.method, result.converged, result.guide_test)
    groups = groups_of(result, result.draws, lasting=False)
    return judge_chains(labelled(groups, axes_of(result, lasting=False))[0], unchecked(result))


def unchecked(result: FitRecord) -> list[str]:
    """The sites of basis functions that come and go. Their function is judged by its values and local scale."""
    return [
        site_prefix(name) + key
        for name, posterior in result.varying.items()
        for key in (*posterior.family.parameters, PRESENT)
    ]


def findings_of(result: FitRecord) -> Sequence[str]:
    """The faults that convergence does not show, each as a sentence."""
    if result.diagnosis is not None:
        return result.diagnosis.findings
    density, draws = result.density, result.draws
    if density is None:
        return ()
    with isolated(result.seed, result.store), torch.no_grad():
        findings = density.bound.findings(result.posteriors) + at_bounds(density, draws)
        for function in result.functions:
            posterior = result.named[function.name]
            findings += in_quadrature(function, posterior) + in_background(function, posterior)
            if isinstance(function, AutoPrior):
                findings += at_the_most(posterior.used.sum(1), function.most, function.way_to_more)
                continue
            findings += in_basis(function, posterior)
            if not result.varying:
                findings += in_other_units(density, function, posterior, draws)
        findings += funnels(density, draws, result.stats)
        if result.method == "svi":
            findings += held_at_a_point(density, draws)
        if result.method == "nuts" and result.n_draws >= _FEWEST_FOR_MIRRORS:
            findings += mirror_modes(density, draws)
    return findings


def remarks_of(result: FitRecord) -> Sequence[str]:
    return [] if result.density is None else remarks_on(result.density, result.draws)
