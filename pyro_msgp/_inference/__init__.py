"""Layer 3: MAP, SVI and NUTS for any Pyro model; the estimators' search; kernel machines; prediction."""
