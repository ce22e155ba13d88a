"""Machine code for a torch function and its gradient, and a sampler that runs on it. It knows nothing of Pyro."""
