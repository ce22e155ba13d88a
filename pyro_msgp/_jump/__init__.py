"""Sampling the number of basis functions too, by reversible jumps on the evidence with the weights integrated out."""
