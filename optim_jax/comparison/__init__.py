"""Training several optimizers, rates and seeds alike, and ranking them."""
