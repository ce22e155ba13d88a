"""Whether draws can be trusted, in plain words."""

import json
import math
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import NamedTuple

import numpy as np

from .arviz_data import InferenceData, Variable, legal_name
from .chains import r_hat_and_ess, tail_ess
from .listed import Listed

LOCAL_SCALE = "local_lengthscale"
MAX_DIVERGING = MAX_CUT_SHORT = 0.01
"""The shares of the draws that may diverge, and that may reach the limit on a tree's depth."""
MIN_BFMI = 0.3
"""Stan's limit on the Bayesian fraction of missing information, for each chain."""


_EVEN_WEIGHTS = 0.8
"""A guide passes if its weights' effective size is this share of the draws, whatever the shape of their tail.
Of 2,000 normal guides with a true k of 0.7, tested on 1,000 draws each, the best reached 0.67."""
HONEST_SCORES = "To compare models, score rows that were held out."

_LIMITS = {"predictions": (1.02, 200), "widths": (1.05, 100), "other": (1.05, 100)}
"""The largest R-hat and the least bulk effective sample size that pass. That of the tails may be half as large."""
_JUMP_LIMITS = (1.05, 100)
_TITLES = {"predictions": "Predictions", "widths": "Widths", "other": "Other parameters"}
_MAX_VALUES = 500
"""Of a variable with more values than this, an even selection is checked."""


def pareto_limit(n_draws: int) -> float:
    """The largest Pareto k at which so many importance ratios can be trusted (Vehtari et al. 2024)."""
    return min(1 - 1 / math.log10(n_draws), 0.7)


@dataclass(frozen=True)
class GuideTest:
    """What the ratios of the posterior to a guide say of that guide (Yao et al. 2018)."""

    pareto_k: float
    effective_share: float
    """The effective sample size of the ratios, over their number."""
    n_draws: int

    @property
    def passed(self) -> bool:
        return self.pareto_k < pareto_limit(self.n_draws) or self.effective_share > _EVEN_WEIGHTS

    @property
    def verdict(self) -> str:
        ratios, limit = f"Pareto k of its importance ratios is {self.pareto_k:.2f}", pareto_limit(self.n_draws)
        if self.pareto_k < limit:
            return f"The {ratios}: the guide is close to the posterior."
        if self.passed:
            return (
                f"The guide is close to the posterior: its draws are worth {self.effective_share:.0%} of as many "
                f"exact ones. The {ratios}, which means nothing where they vary so little."
            )
        return (
            f"But the {ratios}, where under {limit:.2g} is good: the guide misses part of the posterior. Its "
            "predictions may serve, but its intervals may be too narrow. For those, move to NUTS."
        )


@dataclass(frozen=True)
class Check:
    """The worst R-hat and effective sample sizes in a set of quantities, and whose they are."""

    r_hat: float
    ess: float
    ok: bool
    worst: str
    tail_ess: float | None = None
    """None in a file from before version 0.5."""


@dataclass(frozen=True, repr=False)
class Diagnosis(Listed):
    """Whether a fit can be trusted. Print it to read it; in an ``if``, it is its ``ok``.

    Attributes:
        ok, message: The verdict, and the reasons with what to try next.
        predictions, widths, other: Each has the worst ``r_hat``, ``ess`` and ``tail_ess``, ``ok``, and the name
            of the ``worst`` quantity. It is None where there is nothing to check, as for MAP and SVI.
        divergences: Their number.
        findings: Faults other than of convergence, a sentence each: structure in the residuals, basis functions
            that cancel, a parameter at a bound, a funnel, or a mirror mode. Any of them makes ``ok`` False.
        pareto_k: For SVI: the tail shape of the guide's importance ratios. From 0.7, ``ok`` is False, unless
            the ratios hardly vary.
    """

    _documented = "ok", "message", "predictions", "widths", "other", "divergences", "findings", "pareto_k"

    ok: bool
    message: str
    predictions: Check | None = None
    widths: Check | None = None
    other: Check | None = None
    divergences: int = 0
    findings: tuple[str, ...] = ()
    pareto_k: float | None = None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def nearness(self) -> str:
        checks = [check for check in (self.predictions, self.widths, self.other) if check]
        r_hat, ess = max((each.r_hat for each in checks), default=1), min((each.ess for each in checks), default=0)
        return f"R-hat {r_hat:.3f}, effective sample size {ess:.0f}"

    def with_findings(self, findings: Sequence[str]) -> "Diagnosis":
        if not findings:
            return self
        lines = [self.message.replace("No sign of trouble in", "Convergence is good in"), "But there is trouble:"]
        lines += [textwrap.fill(finding, 100, initial_indent="- ", subsequent_indent="  ") for finding in findings]
        return replace(self, ok=False, message="\n".join(lines), findings=tuple(findings))

    def with_remarks(self, remarks: Sequence[str]) -> "Diagnosis":
        """With these ``remarks``, which are worth knowing, but are no faults."""
        lines = [textwrap.fill(f"Note: {remark}", 100) for remark in remarks]
        return replace(self, message="\n".join([self.message, *lines]))

    def __repr__(self) -> str:
        return self.message

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{escape(self.message)}</pre>'


def judge(data: InferenceData) -> Diagnosis:
    """The diagnosis of an ``InferenceData`` or ``DataTree``."""
    attrs = data["posterior"].attrs
    if attrs.get("method") in ("map", "svi"):
        test = GuideTest(**json.loads(attrs["guide_test"])) if "guide_test" in attrs else None
        diagnosis = judge_optimizer(attrs["method"], attrs.get("converged"), test)
    else:
        groups = {name: _group(data, name) for name in ("posterior", "predictions", "sample_stats")}
        diagnosis = judge_chains(groups, json.loads(attrs.get("unchecked", "[]")))
    findings, remarks = (json.loads(attrs.get(name, "[]")) for name in ("findings", "remarks"))
    return diagnosis.with_findings(findings).with_remarks(remarks)


def judge_chains(groups: Mapping[str, dict[str, Variable]], unchecked: Collection[str] = ()) -> Diagnosis:
    """Of draws in ArviZ's groups. The ``unchecked`` sites are those of basis functions that come and go."""
    chains, draws = next(iter(groups["posterior"].values())).values.shape[:2]
    if draws < 8:
        return Diagnosis(False, f"{draws} draw(s) of each chain are too few to judge. Raise num_samples.")

    stats = groups["sample_stats"]
    jumps, skipped = any(name.endswith("jump_rate") for name in stats), set(map(legal_name, unchecked))
    sets: dict[str, dict[str, Variable]] = {kind: {} for kind in _LIMITS}
    for name, variable in groups["predictions"].items():
        sets["widths" if name.endswith(LOCAL_SCALE) else "predictions"][name] = variable
    for name, variable in groups["posterior"].items():
        if name not in skipped:
            sets[_kind_of(name, groups["posterior"])][name] = variable
    checks = {
        kind: _check(variables, *(_JUMP_LIMITS if jumps else _LIMITS[kind])) for kind, variables in sets.items()
    }

    transitions = judge_transitions({name: variable.values for name, variable in stats.items()})
    failed = [kind for kind, check in checks.items() if check and not check.ok]

    ok, subject = not failed and transitions.ok, f"these {chains} chain(s) of {draws} draws"
    if not ok:
        lines = [f"Do not rely on {subject}."]
    elif transitions.divergences:
        lines = [f"There is agreement among {subject}, but a few diverged."]
    else:
        lines = [f"No sign of trouble in {subject}."]
    for kind, check in checks.items():
        if check:
            verdict = "good" if check.ok else f"NOT converged; the worst is {check.worst}"
            lines.append(
                f"  {_TITLES[kind]}: R-hat up to {check.r_hat:.3f}, effective sample size at least "
                f"{check.ess:.0f} ({check.tail_ess:.0f} in the tails): {verdict}."
            )
    n_basis = max((variable.values.shape[-2] for variable in sets["widths"].values()), default=0)
    has_spare_widths = checks["widths"] is not None and n_basis > 1
    advice = _jump_advice(failed) if jumps else _advice(checks, failed, transitions, chains, has_spare_widths)
    lines += transitions.lines + [textwrap.fill(line, 100) for line in advice + transitions.advice]
    return Diagnosis(
        ok, "\n".join(lines), divergences=transitions.divergences, findings=(), pareto_k=None, **checks
    )


def _kind_of(name: str, posterior: Mapping[str, Variable]) -> str:
    """The set in which a site is judged. Widths that only follow the lengthscale are no more than that is."""
    key = name.rpartition(".")[2]
    if key == "sigma":
        ratio = posterior.get(f"{name}_ratio")
        is_tied = ratio is not None and np.allclose(ratio.values, ratio.values[0, 0], rtol=1e-5)
        return "other" if is_tied else "widths"
    return "predictions" if key == "noise_std" else "other"


class Transitions(NamedTuple):
    """What NUTS says of its own steps."""

    ok: bool
    divergences: int
    low_bfmi: bool
    lines: list[str]
    advice: list[str]


def judge_transitions(stats: Mapping[str, np.ndarray]) -> Transitions:
    """From those of ArviZ's ``sample_stats`` that there are, each (chains, draws)."""
    ok, divergences, low_bfmi, lines, advice = True, 0, False, [], []
    if "diverging" in stats:
        divergences, share = int(stats["diverging"].sum()), stats["diverging"].mean()
        ok = share < MAX_DIVERGING
        lines.append(
            f"  Divergences: {divergences} ({share:.1%}){'' if ok else ': TOO MANY'}."
            if share
            else "  No divergences."
        )
    if divergences:
        advice.append(
            "Divergences mean that part of the posterior may be missed. Raise target_accept, say to 0.97."
        )
    if "energy" in stats:
        energy = stats["energy"]
        least = (np.square(np.diff(energy)).mean(1) / (energy.var(1, ddof=1) + 1e-300)).min()
        if low_bfmi := bool(least < MIN_BFMI):
            lines.append(f"  Energy: BFMI as low as {least:.2f}: TOO LOW, since it should be above {MIN_BFMI}.")
            advice.append(
                "A low BFMI means that the chains cannot reach the tails, as in the neck of a funnel. More draws "
                "help little. Write the model in other parameters, or give its scales tighter priors."
            )
    cut_short = stats.get("reached_max_treedepth", np.zeros(1)).mean()
    if cut_short:
        lines.append(f"  Tree depth: {cut_short:.1%} of the draws stopped at its limit.")
    if cut_short >= MAX_CUT_SHORT:
        advice.append("At the limit of the tree depth, NUTS explores slowly. Raise max_tree_depth.")
    return Transitions(
        bool(ok and not low_bfmi and cut_short < MAX_CUT_SHORT), divergences, low_bfmi, lines, advice
    )


def judge_optimizer(method: str, converged: bool | None, test: GuideTest | None = None) -> Diagnosis:
    """Of MAP, or of SVI with the ``test`` of its guide. ``converged`` is None for a guide that the user fitted."""
    if converged is None:
        state = "was run outside this library, so see for yourself that its loss settled."
    elif converged:
        state = "converged."
    else:
        state = "stopped before it converged. Raise the limit that ended it: max_iter or time_limit."

    if method == "map":
        verdict = "It is one point, so it says nothing of how well the data determine its parameters."
    elif test is None:
        verdict = "Its guide was not tested, and a guide's intervals tend to be too narrow."
    else:
        verdict = test.verdict
    if test is None or not test.passed:
        verdict += f" Its ArviZ data have no log_likelihood, since LOO would flatter it. {HONEST_SCORES}"
    lines = [f"{'The MAP fit' if method == 'map' else 'SVI'} {state}", textwrap.fill(verdict, 100)]
    ok = (converged is None or bool(converged)) and (test is None or test.passed)
    return Diagnosis(ok, "\n".join(lines), pareto_k=None if test is None else test.pareto_k)


def _jump_advice(failed: list[str]) -> list[str]:
    if "predictions" in failed:
        return [
            "In some places the chains explain the data differently. Their mean is still a fair fit, but "
            "their spread there is a rough one. Raise num_warmup and num_samples."
        ]
    return ["You can use the predictions. For the rest, raise num_samples."] if failed else []


def _advice(
    checks: dict[str, Check | None],
    failed: list[str],
    transitions: Transitions,
    chains: int,
    has_spare_widths: bool,
) -> list[str]:
    advice = []
    if failed and checks["predictions"] and "predictions" not in failed and transitions.ok:
        subject = "a table of sigma means nothing yet" if "widths" in failed else "not every parameter"
        advice.append(f"You can use the predictions, but {subject}.")
    if any(check and check.r_hat > 1.1 for check in checks.values()):
        remedy = (
            "The data may not determine so many basis functions: try fewer, give centers near the "
            "features that you expect, or tighten the prior on log_width."
            if has_spare_widths
            else "Look at the trace plots for separate modes, or for parameters that only trade off."
        )
        advice.append(f"The chains disagree. Raise num_warmup and num_samples. {remedy}")
    elif failed:
        advice.append("The chains are close to agreeing, but too short: double num_samples.")
    if transitions.divergences and has_spare_widths:
        advice.append("Where two basis functions merge, steps diverge. Fewer of them help with that.")
    if chains == 1:
        advice.append("With one chain, R-hat only compares its parts and cannot see other modes. Run four.")
    return advice


def _group(data: InferenceData, name: str) -> dict[str, Variable]:
    arrays = data[name].data_vars if name in data else {}
    return {key: Variable(a.values, {dim: a[dim].values for dim in a.dims}) for key, a in arrays.items()}


def _check(variables: dict[str, Variable], max_r_hat: float, min_ess: float) -> Check | None:
    labels, columns = [], []
    for name, (array, coords) in variables.items():
        values = array.reshape(*array.shape[:2], -1)
        # Fixed values have no R-hat.
        varying = np.flatnonzero(values.max((0, 1)) != values.min((0, 1)))
        for k in varying[:: 1 + len(varying) // _MAX_VALUES]:
            index = np.unravel_index(k, array.shape[2:])
            place = ", ".join(str(axis[i]) for axis, i in zip(list(coords.values())[2:], index, strict=True))
            labels.append(f"{name}[{place}]" if place else name)
            columns.append(values[..., k])
    if not columns:
        return None
    draws = np.stack(columns).astype(float)
    if draws.shape[1] == 1:
        draws = draws[..., : draws.shape[2] // 2 * 2].reshape(len(labels), 2, -1)
    r_hat, ess = r_hat_and_ess(draws)
    tails = tail_ess(draws)
    sizes = np.minimum(ess, 2 * tails)
    worst = r_hat.argmax() if r_hat.max() > max_r_hat else sizes.argmin()
    ok = bool(r_hat.max() <= max_r_hat and sizes.min() >= min_ess)
    return Check(float(r_hat.max()), float(ess.min()), ok, labels[worst], float(tails.min()))
