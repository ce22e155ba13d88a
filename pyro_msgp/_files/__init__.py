"""The fields of a saved model, and their form as JSON data with arrays."""
