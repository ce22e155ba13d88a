"""Layer 3: starting values, MAP, SVI and NUTS, for any Pyro model."""
