import numpy as np
import pyro.distributions as dist
import pytest
import torch
from sklearn.base import clone
from support import fit_briefly, tensor, wave

import pyro_msgp as ms
from pyro_msgp._core.units import Scale, Units


def test_nested_parameters_of_an_estimator():
    kernel = ms.PeriodicKernel(1.0, period=2.0)
    regressor = ms.MultiscaleRegressor(kernel=kernel)
    assert regressor.get_params()["kernel__period"].tolist() == [2.0]
    other = clone(regressor).set_params(kernel__period=[3.0], kernel__lengthscale=0.5)
    assert (other.kernel.period.tolist(), other.kernel.lengthscale.tolist()) == ([3.0], [0.5])
    assert kernel.period.tolist() == [2.0]


def test_changing_the_kernel_afterward_leaves_the_fit_alone():
    X, y = wave(30)
    regressor = fit_briefly(ms.MultiscaleRegressor, X, y, 2, kernel=ms.GaussianKernel(0.5))
    before = regressor.predict(X)
    regressor.set_params(kernel__lengthscale=50.0)
    np.testing.assert_array_equal(regressor.predict(X), before)
    assert regressor.to_arviz()["prior"]["lengthscale"].median() == pytest.approx(0.5, rel=0.2)


def test_a_kernel_declares_a_value_for_each_input():
    class Tilted(ms.Kernel):
        parameters = (*ms.Kernel.parameters, ms.Parameter("tilt", ("feature",), dist.Normal(0.0, 2.0)))

        def correlation(self, x, other):
            return torch.exp(-0.5 * ((x[:, None] - other) ** 2 * self.tilt.exp()).sum(-1))

    X, y = wave(30, d=2)
    data = fit_briefly(ms.MultiscaleRegressor, X, y, 2, kernel=Tilted(1.0, tilt=[0, 0]), basis="kernel").to_arviz()
    assert data["posterior"]["tilt"].dims[2:] == ("feature",)
    assert data["prior"]["tilt"].std() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[1.0, 1.0]]),
        ({"x_power": -1, "y_power": 1}, [[2.5, 0.5]]),
        ({"x_power": 1, "location": True}, [[102.0, 10.0]]),
        ({"y_power": 1, "location": True}, [[12.0, 12.0]]),
    ],
)
def test_units_follow_the_declaration(options, expected):
    units = Units(Scale(tensor([100.0, 0.0]), tensor([2.0, 10.0])), Scale(7.0, 5.0))
    declared, ones = {"a": ms.Parameter("a", ("basis", "feature"), **options)}, {"a": tensor([[1.0, 1.0]])}
    torch.testing.assert_close(units.users(ones, declared)["a"], tensor(expected))
    torch.testing.assert_close(units.standard(units.users(ones, declared), declared), ones)


def test_faulty_declarations_are_named():
    with pytest.raises(ValueError, match="then 'feature'"):
        ms.Parameter("a", ("feature", "basis"))
    with pytest.raises(ValueError, match="needs the axis 'feature'"):
        ms.Parameter("a", ("basis",), x_power=1)

    class Shifted(ms.Basis):
        parameters = (*ms.Basis.parameters, ms.Parameter("phase", ("basis",)))

    with pytest.raises(ValueError, match="'phase' has none"):
        ms.register_pair(ms.GaussianKernel, Shifted)
