"""A file holds the fields that the schema lists, and no name that is private to the code."""

import dataclasses
import json
import re

import numpy as np
import pytest
import torch
from kinds import KINDS, fitted
from safetensors import safe_open
from support import bumps, fit_briefly

import pyro_msgp as ms
from pyro_msgp._files import schema
from pyro_msgp._files.codec import decode, encode
from pyro_msgp._fit.config import ModelConfig
from pyro_msgp._fit.recipe import Choice
from pyro_msgp._predict.posterior import Posterior


def private_names(tree):
    return re.findall(r'\["(_\w+)", ', json.dumps(tree, default=lambda array: None))


def test_the_schema_lists_every_field_of_its_records():
    listed = [*schema.RECORDS.values(), (ModelConfig, schema.CONFIG), (Choice, schema.CHOICE)]
    listed.append((Posterior, (*schema.POSTERIOR, "likelihood", "output_names")))
    for kind, names in listed:
        assert set(names) == {each.name for each in dataclasses.fields(kind)}, kind


@pytest.mark.parametrize("kind", ["sum", "own_kernel", "background_and_bases", "rotated", "spline", "periodic"])
def test_no_private_name_reaches_a_file(kind, tmp_path):
    assert kind in KINDS
    model = fitted(kind)
    model.save(tmp_path / "model")
    with safe_open(tmp_path / "model", "numpy") as file:
        assert private_names(json.loads(file.metadata()["tree"])) == []
    # These can be the settings of another fit.
    assert private_names(encode([model.kernel_, model.basis_])) == []


class Shifted(ms.Kernel):
    def __init__(self, lengthscale, variance=1.0):
        super().__init__(lengthscale, variance)
        self._floor = 0.25

    def correlation(self, x, other):
        return self._floor + (1 - self._floor) * torch.exp(-0.5 * (x - other.mT) ** 2)


def test_a_users_own_attributes_are_kept(tmp_path):
    X, y = bumps(40)
    model = fit_briefly(ms.MultiscaleRegressor, X, y, 3, kernel=Shifted(1.0), basis="kernel")
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(ms.load(tmp_path / "model").predict(X), model.predict(X))
    assert decode(encode(Shifted(1.0)), torch.device("cpu"))._floor == 0.25
