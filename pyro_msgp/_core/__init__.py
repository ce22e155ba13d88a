"""What all the rest is built from: declared parameters and their sites, checked data, and its units."""
