"""The ways to make a MAP fit, each of which runs alone, and the policy that lists and compares them."""
