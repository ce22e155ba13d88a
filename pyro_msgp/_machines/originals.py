"""scikit-learn's fitted kernel machines, read as kernel expansions g = Σ αₖ k(·, zₖ).

By the reproducing property ⟨uᵢ, g⟩ = Σ αₖ uᵢ(zₖ). So g's projection onto a basis has the whitened weights Ψ(Z)α,
and ‖g − f‖² = αᵀKα − ‖Ψ(Z)α‖². No data are needed.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.kernel_ridge import KernelRidge
from sklearn.svm import SVC, SVR
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from .._core.dataset import row_chunks
from .._families.gaussian import GaussianKernel
from .._rkhs.features import FeatureMap
from .._rkhs.kernel import Kernel

Parts = tuple[np.ndarray, np.ndarray, ArrayLike, dict[str, Any]]
"""The points, the coefficients, the intercepts, and the settings that give the same problem in our estimator."""


@dataclass(frozen=True)
class KernelExpansion:
    """k functions: ``coefficients`` (k, s) on ``points`` (s, d), and ``intercept`` (k,)."""

    kernel: Kernel
    points: Tensor
    coefficients: Tensor
    intercept: Tensor

    def __call__(self, X: Tensor) -> Tensor:
        """Without the intercept, (k, n)."""
        chunks = row_chunks(len(X), len(self.points), X.device)
        return torch.cat([self.coefficients @ self.kernel(self.points, X[rows]) for rows in chunks], 1)

    @cached_property
    def squared_norm(self) -> Tensor:
        return (self.coefficients * self(self.points)).sum().clamp(min=1e-300)

    def white_weights(self, feature_map: FeatureMap) -> Tensor:
        return feature_map.whiten(feature_map.values(self.points) @ self.coefficients.mT).mT

    def distance(self, feature_map: FeatureMap, weights: Tensor) -> float:
        """‖g − f‖ / ‖g‖, for the functions with these weights (k, m)."""
        white, nearest = weights @ feature_map.precision_tril, self.white_weights(feature_map)
        squared = self.squared_norm - nearest.square().sum() + (white - nearest).square().sum()
        return float((squared.clamp(min=0) / self.squared_norm).sqrt())


def read_original(fitted: BaseEstimator, device: torch.device) -> tuple[KernelExpansion, dict[str, Any]]:
    """Its functions, and the settings that give the same problem in our estimator."""
    if not isinstance(fitted, SVC | SVR | KernelRidge | GaussianProcessRegressor):
        raise TypeError(
            "sparsify takes a fitted SVC, SVR, KernelRidge or GaussianProcessRegressor; got "
            f"{type(fitted).__name__}. From a pipeline or a search, pass the final estimator, and X as it gets it."
        )
    check_is_fitted(fitted, ["dual_coef_", "alpha_"], all_or_any=any)
    if isinstance(fitted, GaussianProcessRegressor):
        points, coefficients, intercept, settings = _gaussian_process(fitted)
    elif fitted.kernel != "rbf":
        raise _not_rbf(getattr(fitted.kernel, "__name__", fitted.kernel))
    elif isinstance(fitted, KernelRidge):
        points, coefficients, intercept = fitted.X_fit_, _one_target(fitted.dual_coef_), 0.0
        gamma = 1 / points.shape[1] if fitted.gamma is None else fitted.gamma
        settings = {"gamma": float(gamma), "alpha": float(np.mean(fitted.alpha))}
    else:
        points, coefficients, intercept, settings = _support_vectors(fitted)
    if not points.shape[0]:
        raise ValueError("This model has no support vectors: it is a constant already.")
    arrays = map(_dense, (points, coefficients, np.atleast_1d(intercept), settings["gamma"]))
    *parts, gamma = (torch.tensor(a, dtype=torch.float64, device=device) for a in arrays)
    return KernelExpansion(GaussianKernel((2 * gamma).rsqrt()), *parts), settings


def _support_vectors(fitted: SVC | SVR) -> Parts:
    points, dual, gamma = _dense(fitted.support_vectors_), _dense(fitted.dual_coef_), float(fitted._gamma)
    if isinstance(fitted, SVR):
        settings = {"loss": "epsilon_insensitive", "epsilon": fitted.epsilon, "fit_intercept": True}
        return points, dual, fitted.intercept_, settings | {"gamma": gamma, "alpha": 0.5 / fitted.C}
    # A support vector has a coefficient for each of the other classes, in their order.
    owner = np.repeat(np.arange(len(fitted.classes_)), fitted.n_support_)
    pairs = itertools.combinations(range(len(fitted.classes_)), 2)
    coefficients = np.array([(owner == i) * dual[j - 1] + (owner == j) * dual[i] for i, j in pairs])
    return (
        points,
        coefficients,
        fitted.intercept_,
        {"gamma": gamma, "C": fitted.C, "class_weight": fitted.class_weight},
    )


def _gaussian_process(fitted: GaussianProcessRegressor) -> Parts:
    terms = [_parts(term, kernels.Product) for term in _parts(fitted.kernel_, kernels.Sum)]
    # Exact types, since scikit-learn's Matern is a subclass of RBF.
    shapes = [[factor for factor in term if type(factor) is not kernels.ConstantKernel] for term in terms]
    sizes = [np.prod([getattr(factor, "constant_value", 1.0) for factor in term]) for term in terms]
    kinds = [tuple(map(type, shape)) for shape in shapes]
    if kinds.count((kernels.RBF,)) != 1 or not set(kinds) <= {(kernels.RBF,), (kernels.WhiteKernel,), ()}:
        raise _not_rbf(fitted.kernel_)
    rbf, alpha = kinds.index((kernels.RBF,)), _one_target(fitted.alpha_) * np.ravel(fitted._y_train_std)
    constant = sum(size for size, kind in zip(sizes, kinds, strict=True) if not kind)
    noise = np.mean(fitted.alpha) + sum(
        s * getattr(f, "noise_level", 0) for s, fs in zip(sizes, shapes, strict=True) for f in fs
    )
    settings = {
        "gamma": 0.5 / np.square(shapes[rbf][0].length_scale),
        "alpha": float(noise / sizes[rbf]),
        "fit_intercept": True,
    }
    return fitted.X_train_, sizes[rbf] * alpha, np.ravel(fitted._y_train_mean) + constant * alpha.sum(), settings


def _parts(kernel: kernels.Kernel, operator: type[kernels.KernelOperator]) -> list[kernels.Kernel]:
    return _parts(kernel.k1, operator) + _parts(kernel.k2, operator) if type(kernel) is operator else [kernel]


def _one_target(coefficients: np.ndarray) -> np.ndarray:
    if coefficients.size != len(coefficients):
        raise ValueError(f"sparsify takes a model of one target; this one has {coefficients.shape[1]}.")
    return coefficients.reshape(1, -1)


def _dense(array: ArrayLike) -> np.ndarray:
    return array.toarray() if hasattr(array, "toarray") else np.asarray(array)


def _not_rbf(kernel: object) -> ValueError:
    return ValueError(f"sparsify needs the RBF kernel, and this model has {kernel!r}.")
