"""What every kernel, every basis and the rule for their Gram matrix provide, and the functions that they span."""
