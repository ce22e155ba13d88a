"""Kernel machines and ``sparsify``, against scikit-learn."""

from io import BytesIO

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from PIL import Image
from scipy.linalg import sqrtm
from sklearn.datasets import make_blobs, make_moons
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC, SVR, LinearSVC
from support import tensor, wave

from pyro_msgp import (
    MultiscaleKernelRidge,
    MultiscaleRegressor,
    MultiscaleSVC,
    plots,
    run_map,
    run_svi,
    sparsify,
)

MOONS = make_moons(60, noise=0.3, random_state=0)
BLOBS = make_blobs(50, centers=3, cluster_std=2, random_state=0)
X, y = (a.numpy() for a in wave(40, d=2))


def on_every_row(kind, rows, **options):
    return kind(basis="tied", centers=rows, random_state=0, **options)


class TestWithACenterOnEveryRow:
    @pytest.mark.parametrize("options", [{}, {"C": 10, "gamma": 2.0, "class_weight": {0: 3.0}}])
    def test_svc(self, options):
        weights = np.linspace(0.5, 2, 60)
        peer = SVC(tol=1e-8, **options).fit(*MOONS, weights)
        ours = on_every_row(MultiscaleSVC, MOONS[0], **options).fit(*MOONS, weights)
        np.testing.assert_allclose(
            ours.decision_function(1.1 * MOONS[0]), peer.decision_function(1.1 * MOONS[0]), atol=2e-3
        )
        dual = peer.dual_coef_[0]
        objective = np.abs(dual).sum() - 0.5 * dual @ rbf_kernel(peer.support_vectors_, gamma=peer._gamma) @ dual
        assert ours.objective_value_ == pytest.approx(objective, rel=1e-4)
        np.testing.assert_allclose(ours.intercept_, peer.intercept_, atol=2e-3)

    def test_several_classes(self):
        rows, labels = BLOBS[0][:43], np.array(list("cab"))[BLOBS[1][:43]]
        peer = SVC(tol=1e-8, class_weight="balanced").fit(rows, labels)
        ours = on_every_row(MultiscaleSVC, rows, class_weight="balanced").fit(rows, labels)
        np.testing.assert_allclose(ours.decision_function(BLOBS[0]), peer.decision_function(BLOBS[0]), atol=2e-3)
        np.testing.assert_array_equal(ours.predict(BLOBS[0]), peer.set_params(break_ties=True).predict(BLOBS[0]))

    @pytest.mark.parametrize(
        ("loss", "peer"),
        [
            ("logistic", LogisticRegression(tol=1e-10)),
            ("squared_hinge", LinearSVC(tol=1e-10, intercept_scaling=1e3, dual=False)),
            (lambda f, y: (1 + (-y * f).exp()).log(), LogisticRegression(tol=1e-10)),
        ],
    )
    def test_other_losses(self, loss, peer):
        features = sqrtm(rbf_kernel(MOONS[0], gamma=1.0)).real
        ours = on_every_row(MultiscaleSVC, MOONS[0], gamma=1.0, loss=loss).fit(*MOONS)
        expected = peer.fit(features, MOONS[1]).decision_function(features)
        np.testing.assert_allclose(ours.decision_function(MOONS[0]), expected, atol=2e-3)

    def test_kernel_ridge(self):
        peer, ours = (
            KernelRidge(0.1, kernel="rbf").fit(X, 100 * y),
            on_every_row(MultiscaleKernelRidge, X, alpha=0.1).fit(X, 100 * y),
        )
        np.testing.assert_allclose(ours.predict(1.1 * X), peer.predict(1.1 * X), atol=1e-3)
        assert ours.objective_value_ == pytest.approx(0.1 * peer.dual_coef_ @ (100 * y), rel=1e-6)

    def test_svr(self):
        options = {"alpha": 0.5 / 3, "gamma": "scale", "loss": "epsilon_insensitive", "fit_intercept": True}
        ours = on_every_row(MultiscaleKernelRidge, X, **options).fit(X, y + 5)
        np.testing.assert_allclose(ours.predict(X), SVR(C=3, tol=1e-8).fit(X, y + 5).predict(X), atol=2e-3)


def test_a_few_free_basis_functions_come_close_to_the_whole_machine():
    rows, labels = make_moons(2300, noise=0.25, random_state=0)
    train, test = (rows[:300], labels[:300]), (rows[300:], labels[300:])
    free, tied = (
        MultiscaleSVC(4, C=10, gamma=1, basis=basis, random_state=0).fit(*train) for basis in ("axis", "tied")
    )
    assert free.objective_value_ < tied.objective_value_
    assert free.score(*test) > SVC(C=10, gamma=1).fit(*train).score(*test) - 0.01


class TestSparsify:
    @pytest.mark.parametrize(
        ("original", "data"),
        [
            (SVC(), MOONS),
            (SVC(), BLOBS),
            (SVR(), (X, y + 5)),
            (KernelRidge(kernel="rbf"), (X, y)),
            (
                GaussianProcessRegressor(
                    2.0 * RBF([0.8, 1.1]) + WhiteKernel(0.1) + 0.5, normalize_y=True, optimizer=None
                ),
                (X, 9 * y + 5),
            ),
        ],
        ids=["two classes", "three classes", "SVR", "KernelRidge", "GP"],
    )
    def test_on_its_own_support_vectors_it_is_the_original(self, original, data):
        original.fit(*data)
        points = getattr(original, "support_vectors_", data[0])
        small = sparsify(original, len(points), centers=points, basis="tied")
        method = "decision_function" if isinstance(original, SVC) else "predict"
        np.testing.assert_allclose(getattr(small, method)(data[0]), getattr(original, method)(data[0]), atol=2e-3)
        assert max(small.remaining_error_.values()) < 1e-3

    def test_the_reported_distance_is_right_and_bounds_the_error(self):
        original = KernelRidge(0.1, kernel="rbf", gamma=1.0).fit(X, y)
        small = sparsify(original, 6, basis="tied", random_state=0)
        points = np.r_[X, small.centers_]
        difference = np.r_[original.dual_coef_, -small._result.posterior.draws["weights"][0]]
        distance = np.sqrt(difference @ rbf_kernel(points, gamma=1.0) @ difference)
        norm = np.sqrt(original.dual_coef_ @ original.predict(X))
        assert small.remaining_error_["rkhs"] == pytest.approx(distance / norm, rel=1e-5)
        assert np.abs(small.predict(2 * X) - original.predict(2 * X)).max() < distance

        free, with_rows = sparsify(original, 6, random_state=0), sparsify(original, 6, X, random_state=0)
        assert free.remaining_error_["rkhs"] < small.remaining_error_["rkhs"]
        assert with_rows.remaining_error_["rms"] < free.remaining_error_["rms"]

    def test_with_rows_a_classifier_keeps_its_labels(self):
        rows, labels = make_moons(300, noise=0.25, random_state=0)
        original = SVC(C=10, gamma=1).fit(rows, np.array(["no", "yes"])[labels])
        small = sparsify(original, 4, rows, random_state=0)
        assert (
            small.remaining_error_["disagreement"]
            == np.mean(small.predict(rows) != original.predict(rows))
            < 0.015
        )

    @pytest.mark.parametrize(
        ("original", "message"),
        [
            (SVR(kernel="poly"), "'poly'"),
            (KernelRidge(), "'linear'"),
            (GaussianProcessRegressor(Matern(), optimizer=None), "Matern"),
        ],
    )
    def test_other_kernels_are_refused_by_name(self, original, message):
        with pytest.raises(ValueError, match=message):
            sparsify(original.fit(X, y), 3)


def location():
    pyro.sample(
        "obs",
        dist.Normal(pyro.sample("centers", dist.StudentT(3, tensor([5.0, -3.0]), 1.0).to_event(1)).prod(), 0.1),
        obs=tensor(2.0),
    )


@pytest.mark.parametrize(
    "run",
    [
        lambda callback: run_map(location, callback=callback),
        lambda callback: run_svi(location, callback=callback),
        lambda callback: MultiscaleRegressor(3, callback=callback).fit(*wave(80)),
        lambda callback: MultiscaleSVC(3, callback=callback).fit(*MOONS),
        lambda callback: sparsify(SVC().fit(*MOONS), 3, callback=callback),
    ],
    ids=["run_map", "run_svi", "regressor", "SVC", "sparsify"],
)
def test_a_callback_sees_each_step_and_can_stop_the_fit(run):
    seen = []
    run(lambda step: seen.append((step.iteration, step.loss, step.values["centers"])) or step.iteration == 4)
    iterations, losses, centers = zip(*seen, strict=True)
    assert iterations == (1, 2, 3, 4)
    assert np.isfinite(losses).all()
    assert (centers[0] != centers[-1]).any()


@pytest.mark.slow
def test_the_animation(tmp_path):
    movie = plots.Animation(*MOONS, frames=4)
    MultiscaleSVC(3, basis="rotated", callback=movie, random_state=0).fit(*MOONS)
    movie.save(tmp_path / "svm.gif")
    assert Image.open(BytesIO((tmp_path / "svm.gif").read_bytes())).n_frames == 4
    assert "data:image/gif;base64,R0lGOD" in movie._repr_html_()
