"""How well a function fits the data: the likelihoods, and the objectives that integrate its weights out."""
