"""Layer 1: kernels, bases, their inner products and the collapsed objectives, in plain torch."""

from . import gaussian_pair  # noqa: F401  (registers the built-in pair)
