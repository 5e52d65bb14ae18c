"""An imported PyTorch module: its graphs, the pure function that evaluates them, and its run."""
