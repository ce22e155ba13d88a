"""Sampling the number of basis functions too, by reversible jumps with the weights integrated out."""
