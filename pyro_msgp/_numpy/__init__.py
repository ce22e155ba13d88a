"""Layer 0: code that needs NumPy alone, and never imports torch."""
