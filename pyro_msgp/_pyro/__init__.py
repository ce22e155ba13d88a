"""Layer 2: the prior as a Pyro distribution, the random function, and the ready-made model."""
