"""What follows from a function's draws, without the model or its rows: means, variances, samples and summaries."""
