"""Sources of batches, and the position in them."""
