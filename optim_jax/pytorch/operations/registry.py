"""The table of the JAX functions that stand for PyTorch's operations."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from optim_jax.layers.random import bernoulli

F = TypeVar("F", bound=Callable[..., Any])


class Lowering(NamedTuple):
    """A JAX function that takes all the arguments in an operation's schema.

    Its results are cast to PyTorch's dtypes, and may have more or fewer axes of length one. Of
    several results, it may leave out the last ones if only PyTorch's backward pass reads them.

    Attributes:
        function: The function.
        promotes: Its arrays come in the dtype of the result, and floats in at least float32.
        takes_result: It is also given ``result``, the shape and dtype of its first result.
        takes_draws: It is also given ``draws``, its :class:`Draws`.
    """

    function: Callable[..., Any]
    promotes: bool = False
    takes_result: bool = False
    takes_draws: bool = False


class Draws:
    """The random numbers of one operation.

    Attributes:
        keeps_all: Dropout drops nothing, so that the result can be compared with PyTorch's.
    """

    def __init__(self, key: jax.Array | None, keeps_all: bool = False) -> None:
        self._key = key
        self.keeps_all = keeps_all

    @property
    def key(self) -> jax.Array:
        if self._key is None:
            raise ValueError(
                "it draws random numbers, so pass key=. A loss function that calls the model is "
                "given one if it has the arguments (params, batch, key, training)"
            )
        return self._key

    def fold_in(self, number: int) -> "Draws":
        """Other draws for each ``number``."""
        return Draws(jax.random.fold_in(self.key, number), self.keeps_all)

    def bernoulli(self, p: Any, shape: tuple[int, ...]) -> jax.Array:
        """Flags that are true with the probability ``p``."""
        return jnp.broadcast_to(p > 0, shape) if self.keeps_all else bernoulli(self.key, p, shape)


_LOWERINGS: dict[str, Lowering] = {}


def lowering(*names: str, **traits: bool) -> Callable[[F], F]:
    """Register a function for these operations, with the ``traits`` of a :class:`Lowering`.

    A name such as ``max`` stands for all overloads of ATen's operation, and ``max.dim`` for one.
    """

    def register(function: F) -> F:
        for name in names:
            full = name.replace("::", ".") if "::" in name else f"aten.{name}"
            _LOWERINGS[full] = Lowering(function, **traits)
        return function

    return register


def lowering_for(operation: str) -> Lowering | None:
    """The lowering of an overload such as ``aten.max.dim``, if it has one."""
    return _LOWERINGS.get(operation) or _LOWERINGS.get(operation.rpartition(".")[0])


def register_op(name: Any, *, random: bool = False) -> Callable[[F], F]:
    """Teach ``from_torch`` an operation of PyTorch's, or one of your own from ``torch.library``.

    The decorated JAX function is given every argument in the operation's schema, with arrays for
    tensors, and by name those that follow its ``*``. JAX differentiates it, so use
    ``jax.custom_jvp`` for another gradient. It serves the models that are imported afterwards.

    Args:
        name: The operation or its name: ``"aten.special_zeta"`` or ``"mine::scale"`` for all its
            overloads, or ``"aten.max.dim"`` for one.
        random: The function is also given a ``key``, which is new in each step.

    Returns:
        A decorator, which returns the function as it is.

    >>> @register_op("aten.special_zeta")
    ... def zeta(x, q):
    ...     return jax.scipy.special.zeta(x, q)
    """
    namespace, _, rest = str(name).removeprefix("torch.ops.").replace("::", ".").partition(".")
    if not all(part.isidentifier() for part in (namespace, *rest.split("."))):
        raise ValueError(f"name an operation as in 'aten.relu' or 'mine::scale', got {name!r}")

    def register(function: F) -> F:
        def with_key(*args: Any, draws: Draws, **kwargs: Any) -> Any:
            return function(*args, key=draws.key, **kwargs)

        for overload in [x for x in _LOWERINGS if x.startswith(f"{namespace}.{rest}.")]:
            del _LOWERINGS[overload]
        lowering(f"{namespace}::{rest}", takes_draws=random)(with_key if random else function)
        return function

    return register
