"""Layer 4: the scikit-learn estimators, saving and export, and ArviZ output."""
