"""A classifier as files that ONNX Runtime and `tokenizers` serve, without JAX."""
