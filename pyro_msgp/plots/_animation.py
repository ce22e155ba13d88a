"""A film of a two-class fit being optimized."""

import base64
from io import BytesIO

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from PIL import Image

from .._core.inputs import read_inputs, read_targets
from .._estimators.classifier import read_labels
from .._families.rotated import RotatedBasis
from .._infer.progress import Step
from .._rkhs.basis import CENTERS
from .._rkhs.features import INTERCEPT, WEIGHTS
from .._runtime.checks import column_names, whole_number
from .._runtime.files import FilePath, write_atomically
from ._fits import covariances_in, draw_ellipses


class Animation:
    """A callback that films the decision boundary and the Gaussian basis functions of a fit to two classes.

    Pass it as ``callback`` to ``MultiscaleSVC``, ``MultiscaleClassifier`` or ``sparsify``. Afterward it plays
    inline in a notebook, and ``save`` writes a GIF.

    Args:
        X, y: The rows (n, 2) and the labels to draw behind the fit.
        frames: At most this many iterations are shown, more of them early, when most happens.

    Example:
        >>> plane, labels = np.c_[X, X**2], y > 0.5
        >>> movie = plots.Animation(plane, labels, frames=2)
        >>> machine = MultiscaleSVC(1, callback=movie, random_state=0).fit(plane, labels)
        >>> movie.save("fit.gif")
    """

    def __init__(self, X: ArrayLike, y: ArrayLike, frames: int = 40) -> None:
        self._names = column_names(X) or ("x[0]", "x[1]")
        rows = read_inputs(X, 2)
        self._X, self._y = (
            rows.detach().cpu().double().numpy(),
            read_targets(read_labels(y)[0], rows, check=False).cpu().numpy(),
        )
        self._frames = whole_number("frames", frames, 2)
        self._steps: list[tuple[int, float, dict[str, np.ndarray]]] = []

    def __call__(self, step: Step) -> None:
        values = {name: value.detach().cpu().numpy() for name, value in step.values.items()}
        if values[WEIGHTS.name].ndim != 1 or values[CENTERS.name].shape[1] != 2:
            raise ValueError("An Animation shows one function of two inputs, as for two classes.")
        self._steps = [*self._steps[: step.iteration - 1], (step.iteration, step.loss, values)]

    def save(self, path: FilePath) -> None:
        """Write the GIF to ``path``."""
        write_atomically(path, self._gif())

    def _repr_html_(self) -> str:
        data = base64.b64encode(self._gif()).decode()
        return f'<img alt="The fit being optimized" src="data:image/gif;base64,{data}">'

    def _gif(self) -> bytes:
        if not self._steps:
            raise ValueError("There is nothing to show yet. Pass this as the callback of a fit first.")
        shown = np.unique(np.geomspace(1, len(self._steps), min(self._frames, 10**5)).round().astype(int)) - 1
        first, *others = (self._draw(*self._steps[k]) for k in shown)
        file = BytesIO()
        first.save(file, "GIF", save_all=True, append_images=others, duration=[200] * len(others) + [2000], loop=0)
        return file.getvalue()

    def _draw(self, iteration: int, loss: float, values: dict[str, np.ndarray]) -> Image.Image:
        margin = 0.15 * np.ptp(self._X, axis=0)
        sides = np.linspace(self._X.min(0) - margin, self._X.max(0) + margin, 100).T
        basis = RotatedBasis(values[CENTERS.name], covariances_in(values), "height")
        grid = torch.from_numpy(np.stack(np.meshgrid(*sides), -1).reshape(-1, 2))
        decisions = (basis(grid).numpy() @ values[WEIGHTS.name] + values[INTERCEPT.name]).reshape(100, 100)

        figure = Figure(figsize=(5, 4), dpi=80)
        figure.subplots_adjust(0.14, 0.13, 0.97, 0.92)
        ax = figure.subplots()
        ax.contourf(*sides, decisions, [-np.inf, 0, np.inf], colors=["#dbe9f6", "#fde6cf"])
        ax.scatter(self._X[:, 0], self._X[:, 1], c=np.where(self._y > 0, "C1", "C0"), s=4, linewidths=0)
        if decisions.min() < 0 < decisions.max():
            ax.contour(*sides, decisions, [0], colors="black", linewidths=1.8)
        draw_ellipses(ax, values)
        ax.plot(*values[CENTERS.name].T, "k+", scalex=False, scaley=False)
        ax.set(xlim=sides[0, [0, -1]], ylim=sides[1, [0, -1]], title=f"iteration {iteration}, loss {loss:.5g}")
        ax.set_xlabel(self._names[0], parse_math=False)
        ax.set_ylabel(self._names[1], parse_math=False)
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").quantize(32)
