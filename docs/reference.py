"""Writes reference.md from the docstrings: ``make reference``."""

import inspect
import re
import textwrap
from pathlib import Path

import pyro_msgp
from pyro_msgp import plots
from pyro_msgp._core.parameter import Scales
from pyro_msgp._infer.density import LogDensity
from pyro_msgp._infer.progress import Step
from pyro_msgp._infer.result import Result
from pyro_msgp._runtime.diagnosis import Diagnosis
from pyro_msgp._runtime.predictor import Predictor
from pyro_msgp.botorch import MultiscaleSurrogate

SECTIONS = {
    "Estimators": "MultiscaleRegressor MultiscaleClassifier MultiscaleSVC MultiscaleKernelRidge sparsify",
    "Peaks": "MultiscalePeaks",
    "Files": "load load_predictor",
    "Pyro": "MultiscaleModel MultiscaleFunction MultiscalePrior WhitenReparam",
    "Inference": "run_map run_svi run_nuts log_density to_arviz diagnose",
    "Kernels": "GaussianKernel LinearKernel MaternKernel RadialMaternKernel PeriodicKernel PolynomialKernel "
    "RationalQuadraticKernel",
    "Bases": "GaussianBasis RotatedBasis SplineBasis WrappedBasis PolynomialBasis gram",
    "Extending": "Kernel SpectralKernel Basis Parameter register_pair check_pair",
}
RETURNED = [Result, Diagnosis, Predictor, Step, LogDensity, Scales]
PUBLIC_METHODS = {
    Result: "save",
    LogDensity: "__call__ value_and_gradient values",
    pyro_msgp.MultiscaleModel: "__call__",
    pyro_msgp.Parameter: "shape",
}
"""Of the classes whose other documented methods serve the package alone."""


def call(name, function):
    """Its signature, without the types."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return re.sub(r"<function (\w+) at \w+>", r"\1", f"`{name}{bare}`")


def prose(documented):
    """A docstring as Markdown: its "Args:" and the like become lists."""
    text, _, example = (inspect.getdoc(documented) or "").partition("\nExample:\n")
    text = re.sub(r"\n {8,}", " ", text).rstrip()
    text = re.sub(r"^(Args|Attributes|Returns):\n", r"*\1*\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}", "", text, flags=re.MULTILINE).replace("``", "`").replace("<name>", "name")
    text = re.sub(r"docs/(\w+\.md)", r"[\1](\1)", text)
    return f"{text}\n\n```pycon\n{textwrap.dedent(example)}\n```" if example else text


def methods(kind):
    """The documented public ones that the package defines."""
    for name, member in inspect.getmembers(kind, inspect.isroutine):
        ours = getattr(member, "__module__", None) and member.__module__.startswith("pyro_msgp")
        # What a subclass may have to write is listed under its base alone.
        left_open = ours and name not in vars(kind) and "raise NotImplementedError" in inspect.getsource(member)
        public = (
            name in PUBLIC_METHODS[kind].split()
            if kind in PUBLIC_METHODS
            else name[0] != "_" or name == "__call__"
        )
        if ours and public and member.__doc__ and not left_open:
            yield name, member


def method_entry(kind, name, member, seen):
    """An inherited one is described once."""
    owner = seen.setdefault(member.__qualname__, kind.__name__)
    text = " ".join(prose(member).split()) if owner == kind.__name__ else f"As for `{owner}`."
    return f"- {call(name, member)}: {text}"


def entry(thing, seen):
    parts = [f"### {thing.__name__}", *[call(thing.__name__, thing)] * (thing not in RETURNED), prose(thing)]
    listed = (
        "\n".join(method_entry(thing, *each, seen) for each in methods(thing)) if inspect.isclass(thing) else ""
    )
    return "\n\n".join(parts + ["*Methods*", listed] * bool(listed))


def page():
    groups = {title: [getattr(pyro_msgp, name) for name in names.split()] for title, names in SECTIONS.items()}
    assert sorted(" ".join(SECTIONS.values()).split()) == sorted(pyro_msgp.__all__)
    groups |= {"What calls return": RETURNED, "Plots": [getattr(plots, name) for name in plots.__all__]}
    groups["BoTorch"] = [MultiscaleSurrogate]
    opening = (
        "The whole public interface: a member that is not listed here may change. `make reference` writes this "
        "page from the docstrings. The examples run as tests, with `X` (40, 1) and `y` (40,) a noisy bump at 0."
    )
    parts, seen = ["# Reference", opening], {}
    for title, things in groups.items():
        intro = [prose(plots), "They are in `pyro_msgp.plots`."] * (title == "Plots")
        parts += [f"## {title}", *intro, *(entry(thing, seen) for thing in things)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
