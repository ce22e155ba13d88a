"""Layer 4: prediction, ArviZ output and the scikit-learn estimator."""
