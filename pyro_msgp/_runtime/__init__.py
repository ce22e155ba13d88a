"""What needs NumPy alone, and never imports torch: the predictor, files, ArviZ's container and its diagnosis."""
