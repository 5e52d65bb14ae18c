"""How the axes of an array here relate to those of PyTorch's tensor."""


def is_kernel(path: str) -> bool:
    """Whether a leaf has Flax's order of axes, ``(*window, in, out)``. Others have PyTorch's."""
    return path.rpartition("/")[2] == "kernel"


def torch_axes(path: str, ndim: int) -> tuple[int, ...]:
    """The axes of a leaf, in the order that PyTorch has them: ``(out, in, *window)``."""
    if is_kernel(path) and ndim >= 2:
        return ndim - 1, ndim - 2, *range(ndim - 2)
    return tuple(range(ndim))
