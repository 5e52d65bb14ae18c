"""From a live PyTorch module to its graphs. These files alone import PyTorch."""
