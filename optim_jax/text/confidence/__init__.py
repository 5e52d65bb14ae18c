"""How far a classifier's answers can be trusted. These modules need only NumPy."""
