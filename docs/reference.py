"""Writes reference.md from the docstrings: ``make reference``."""

import inspect
import re
from pathlib import Path

import pyro_msgp
from pyro_msgp import plots
from pyro_msgp._inference.progress import Step
from pyro_msgp._inference.result import Result
from pyro_msgp._numpy.diagnosis import Diagnosis
from pyro_msgp._numpy.predictor import Predictor

SECTIONS = {
    "Estimators": "MultiscaleRegressor MultiscaleClassifier MultiscaleSVC MultiscaleKernelRidge sparsify",
    "Files": "load load_predictor",
    "Pyro": "MultiscaleModel MultiscaleFunction MultiscalePrior",
    "Inference": "run_map run_svi run_nuts to_arviz diagnose",
    "Kernels": "GaussianKernel MaternKernel PeriodicKernel PolynomialKernel RationalQuadraticKernel",
    "Bases": "GaussianBasis RotatedBasis SplineBasis WrappedBasis PolynomialBasis gram",
    "Extending": "Kernel SpectralKernel Basis register_pair check_pair",
}
RETURNED = [Result, Diagnosis, Predictor, Step]


def call(name, function):
    """Its signature, without the types."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return f"`{name}{bare}`"


def prose(documented):
    """A docstring as Markdown: its "Args:" and the like become lists."""
    text = re.sub(r"\n {8,}", " ", inspect.getdoc(documented) or "")
    text = re.sub(r"^(Args|Attributes|Returns):\n", r"*\1*\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}", "", text, flags=re.MULTILINE).replace("``", "`").replace("<name>", "name")
    return re.sub(r"docs/(\w+\.md)", r"[\1](\1)", text)


def methods(kind, seen):
    """The documented public ones that the package defines. An inherited one is described once."""
    for name, member in inspect.getmembers(kind, inspect.isroutine):
        ours = getattr(member, "__module__", None) and member.__module__.startswith("pyro_msgp")
        # What a subclass may have to write is listed under its base alone.
        left_open = ours and name not in vars(kind) and "NotImplementedError" in inspect.getsource(member)
        if ours and (name[0] != "_" or name == "__call__") and member.__doc__ and not left_open:
            owner = seen.setdefault(member.__qualname__, kind.__name__)
            text = " ".join(prose(member).split()) if owner == kind.__name__ else f"As for `{owner}`."
            yield f"- {call(name, member)}: {text}"


def entry(thing, seen):
    parts = [f"### {thing.__name__}", *[call(thing.__name__, thing)] * (thing not in RETURNED), prose(thing)]
    listed = "\n".join(methods(thing, seen)) if inspect.isclass(thing) else ""
    return "\n\n".join(parts + ["*Methods*", listed] * bool(listed))


def page():
    groups = {title: [getattr(pyro_msgp, name) for name in names.split()] for title, names in SECTIONS.items()}
    assert sorted(" ".join(SECTIONS.values()).split()) == sorted(pyro_msgp.__all__)
    groups |= {"What calls return": RETURNED, "Plots": [getattr(plots, name) for name in plots.__all__]}
    parts, seen = (
        ["# Reference", "The whole public interface. `make reference` writes this page from the docstrings."],
        {},
    )
    for title, things in groups.items():
        intro = [prose(plots), "They are in `pyro_msgp.plots`."] * (title == "Plots")
        parts += [f"## {title}", *intro, *(entry(thing, seen) for thing in things)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
