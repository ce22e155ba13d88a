"""GPflow's SGPR, with inducing points or ``Multiscale`` features. peers.py runs this in GPflow's environment."""

import json
import sys
import time
from pathlib import Path

import gpflow
import numpy as np
import tensorflow as tf

folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
tf.config.threading.set_intra_op_parallelism_threads(options["threads"])
tf.config.threading.set_inter_op_parallelism_threads(options["threads"])
given, began = dict(np.load(folder / "given.npz")), time.perf_counter()

inducing = given["centers"]
if options.get("multiscale"):
    inducing = gpflow.inducing_variables.Multiscale(inducing, 0.1 * given["lengthscale"] * np.ones_like(inducing))
kernel = gpflow.kernels.SquaredExponential(given["variance"], given["lengthscale"])
model = gpflow.models.SGPR((given["X"], given["y"][:, None]), kernel, inducing, noise_variance=given["noise"])


def step():
    with tf.GradientTape() as tape:
        loss = model.training_loss()
    return loss, tape.gradient(loss, model.trainable_variables)


def median_seconds(function):
    times = []
    for _ in range(7):
        start = time.perf_counter()
        function()[0].numpy()
        times.append(time.perf_counter() - start)
    return np.median(times[2:])


def out_of_time(intermediate_result):
    if time.perf_counter() - began > options.get("seconds", np.inf):
        raise StopIteration


if options["task"] == "step":
    found = {"seconds": min(median_seconds(tf.function(step, jit_compile=xla)) for xla in (False, True))}
else:
    limits = {"maxiter": options.get("max_iter", 10**6)}
    gpflow.optimizers.Scipy().minimize(
        model.training_loss, model.trainable_variables, options=limits, callback=out_of_time
    )
    seconds = time.perf_counter() - began
    mean, variance = model.predict_y(given["X_test"])
    found = {"seconds": seconds, "mean": mean.numpy()[:, 0], "std": np.sqrt(variance.numpy()[:, 0])}
np.savez(folder / "found.npz", **found)
