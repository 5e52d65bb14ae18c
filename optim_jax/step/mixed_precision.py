"""Mixed precision as ``torch.amp`` has it: narrowed products, and a scale on the loss.

The model is traced, and each product in its program gets a cast before and a cast after it. No
other value changes its type, so loops, branches and derivative rules stay valid as they are. The
derivative of a cast is a cast, which narrows the products of the backward pass too.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core, linear_util
from jax.extend.core import primitives

from optim_jax import _checks
from optim_jax._trees import PyTree
from optim_jax.errors import OptionError
from optim_jax.layers import cudnn

# What is still not finite at this scale is no overflow.
LEAST_SCALE = 2.0**-16
_PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
_KERNELS = ("pallas_call",)  # their authors have chosen each type
_RULES = ("jvp_jaxpr_fun", "fwd_jaxpr_thunk")  # each returns a tuple that starts with a program
_CALLS = (primitives.jit_p, primitives.remat_p)
_DEFAULT_PRECISION = (None, (jax.lax.Precision.DEFAULT,) * 2)


class ScaleState(NamedTuple):
    """The ``scale``, the updates since it changed, and whether the next one has overflowed."""

    scale: jax.Array
    good_updates: jax.Array
    has_overflowed: jax.Array


@dataclasses.dataclass(frozen=True)
class LossScale:
    """The settings of ``torch.amp.GradScaler``, for ``make_train_step(loss_scale=...)``.

    The backward pass runs on the loss times the scale, and its gradients are divided by it again.
    If one is not finite, the update is skipped and the scale shrinks.

    Attributes:
        init_scale: The first scale.
        growth_factor: What the scale is multiplied by when it grows.
        backoff_factor: What it is multiplied by after an overflow.
        growth_interval: The number of updates in a row without overflow after which it grows.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000

    def __post_init__(self) -> None:
        _checks.finite(init_scale=self.init_scale, growth_factor=self.growth_factor)
        _checks.positive(init_scale=self.init_scale, backoff_factor=self.backoff_factor)
        _checks.below_one(backoff_factor=self.backoff_factor)
        _checks.counting(growth_interval=self.growth_interval)
        if self.growth_factor <= 1:
            raise OptionError(f"growth_factor must be above 1, got {self.growth_factor!r}")


def first_scale(settings: LossScale) -> ScaleState:
    return ScaleState(jnp.float32(settings.init_scale), jnp.int32(0), jnp.bool_(False))


def next_scale(settings: LossScale, old: ScaleState, overflows: jax.Array, due: Any) -> ScaleState:
    """The state after a batch. As in PyTorch, the scale changes only when an update is ``due``."""
    has_overflowed = old.has_overflowed | overflows
    good = old.good_updates + 1
    grows = good >= settings.growth_interval
    larger = old.scale * settings.growth_factor
    scale = jnp.where(grows & jnp.isfinite(larger), larger, old.scale)
    scale = jnp.where(has_overflowed, old.scale * settings.backoff_factor, scale)
    good = jnp.where(has_overflowed | grows, 0, good)
    kept = jnp.where(due, scale, old.scale), jnp.where(due, good, old.good_updates)
    return ScaleState(*kept, has_overflowed & jnp.logical_not(due))


def autocast(
    fn: Callable[..., Any], dtype: jax.typing.DTypeLike, exact: Iterable[jax.Array] = ()
) -> Callable[..., Any]:
    """Make ``fn`` multiply in ``dtype``. Its arguments and results need not be arrays.

    A product is left alone if it states a ``precision``, or depends on one of the ``exact`` arrays.
    """
    dtype = jnp.dtype(dtype)
    exact_ids = {id(x) for x in exact if _is_float(x)}

    def at_least(x: Any) -> Any:
        return x.astype(dtype) if _is_float(x) and x.dtype.itemsize < dtype.itemsize else x

    def narrowed(*args: Any, **kwargs: Any) -> PyTree:
        results = []

        def arrays() -> list[jax.Array]:
            own_args, own_kwargs = jax.tree.map(at_least, (args, kwargs))
            results.append(jax.tree.flatten(fn(*own_args, **own_kwargs)))
            return [x for x in results[0][0] if isinstance(x, jax.Array)]

        # A default from outside would look like a product's own precision.
        with jax.default_matmul_precision(None), cudnn.compute_dtype(None if exact_ids else dtype):
            program = jax.make_jaxpr(arrays)()
        constants = zip(program.jaxpr.constvars, program.consts, strict=True)
        kept = {var for var, x in constants if id(x) in exact_ids}
        jaxpr = _Narrowing(dtype).rewrite(program.jaxpr, kept)
        values = iter(jax.core.eval_jaxpr(jaxpr, program.consts))
        leaves, structure = results[0]
        leaves = [next(values) if isinstance(x, jax.Array) else x for x in leaves]
        return jax.tree.unflatten(structure, leaves)

    return narrowed


class _Narrowing:
    """Rewrites programs. One that is called from many places is rewritten, and compiled, once."""

    def __init__(self, dtype: jnp.dtype) -> None:
        self._dtype = dtype
        self._done: dict[core.Jaxpr | core.ClosedJaxpr, Any] = {}

    def rewrite(self, program: Any, exact: set[core.Var]) -> Any:
        """Rewrite a program, closed or not. ``exact`` gains all that depends on its variables."""
        if not isinstance(program, core.Jaxpr):
            jaxpr = self.rewrite(program.jaxpr, exact)
            return program if jaxpr is program.jaxpr else core.ClosedJaxpr(jaxpr, program.consts)
        equations = []
        for equation in program.eqns:
            if any(_among(exact, equation.invars)):
                equations.append(self._exactly(equation, exact))
            else:
                equations += self._narrowed(equation)
        return program if equations == list(program.eqns) else program.replace(eqns=equations)

    def _narrowed(self, equation: core.JaxprEqn) -> list[core.JaxprEqn]:
        name = equation.primitive.name
        if name in _PRODUCTS and self._may_narrow(equation):
            product = _with(equation, preferred_element_type=self._dtype)
            return _computed_in(self._dtype, product, operands=2)
        if name == "gather" and _dtype_of(equation.invars[0]) in (jnp.bfloat16, jnp.float16):
            # The gradient is a sum over repeated indices, which in 16 bits soon stops growing.
            return _computed_in(jnp.dtype(jnp.float32), equation, operands=1)
        if name in _KERNELS:
            return [equation]
        inner = {key: self._parameter(key, value) for key, value in equation.params.items()}
        is_same = all(inner[key] is value for key, value in equation.params.items())
        return [equation if is_same else _with(equation, **inner)]

    def _may_narrow(self, product: core.JaxprEqn) -> bool:
        dtypes = {_dtype_of(var) for var in product.invars[:2]}
        sizes = {x.itemsize for x in dtypes if jnp.issubdtype(x, jnp.floating)}
        # As in PyTorch, 16 bits never replace float64.
        has_fitting_types = bool(sizes) and sizes <= {2, 4, 2 * self._dtype.itemsize}
        is_real = jnp.issubdtype(_dtype_of(product.outvars[0]), jnp.floating)
        is_free = product.params["precision"] in _DEFAULT_PRECISION
        sums = product.primitive.name != "dot_general" or product.params["dimension_numbers"][0][0]
        return has_fitting_types and is_real and is_free and bool(sums) and dtypes != {self._dtype}

    def _parameter(self, key: str, value: Any) -> Any:
        """An equation's parameter, with any programs and derivative rules in it rewritten."""
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if value not in self._done:
                self._done[value] = self.rewrite(value, set())
            return self._done[value]
        if key == "branches":
            return tuple(self._parameter("branch", branch) for branch in value)
        if not isinstance(value, linear_util.WrappedFun) or key not in (*_RULES, "bwd"):
            return value
        if key == "bwd":
            rule = autocast(value.call_wrapped, self._dtype)
        else:
            rule = partial(self._traced_rule, value)
        return linear_util.wrap_init(rule, debug_info=value.debug_info)

    def _traced_rule(self, rule: linear_util.WrappedFun, *args: Any) -> tuple[Any, ...]:
        with jax.default_matmul_precision(None):
            program, *rest = rule.call_wrapped(*args)
        return self._parameter("rule", program), *rest

    def _exactly(self, equation: core.JaxprEqn, exact: set[core.Var]) -> core.JaxprEqn:
        """An equation that reads an exact value. Only calls and branches are looked into."""
        if equation.primitive is primitives.cond_p:
            flags = _among(exact, equation.invars[1:])
            branches = equation.params["branches"]
            exact.update(equation.outvars)
            own = (self.rewrite(x, _chosen(x.jaxpr.invars, flags)) for x in branches)
            return _with(equation, branches=tuple(own))
        if equation.primitive not in _CALLS:
            exact.update(equation.outvars)
            if equation.primitive.name in _PRODUCTS and equation.params["precision"] is None:
                return _with(equation, precision=(jax.lax.Precision.HIGHEST,) * 2)
            return equation
        (body,) = core.jaxprs_in_params(equation.params)
        within = _chosen(body.invars, _among(exact, equation.invars))
        program = self.rewrite(equation.params["jaxpr"], within)
        exact.update(_chosen(equation.outvars, _among(within, body.outvars)))
        return _with(equation, jaxpr=program)


def _computed_in(dtype: jnp.dtype, equation: core.JaxprEqn, operands: int) -> list[core.JaxprEqn]:
    """Cast the first so many operands to ``dtype``, and the result back to the type that it had."""

    def retyped(var: Any) -> core.Var:
        return core.Var(var.aval.update(dtype=dtype, weak_type=False))

    def cast(source: Any, to: Any) -> core.JaxprEqn:
        params = {"new_dtype": to.aval.dtype, "weak_type": to.aval.weak_type, "sharding": None}
        return equation.replace([source], [to], primitives.convert_element_type_p, params)

    sources = equation.invars[:operands]
    inputs = [retyped(var) for var in sources]
    result = retyped(equation.outvars[0])
    inner = equation.replace([*inputs, *equation.invars[operands:]], [result])
    return [*map(cast, sources, inputs), inner, cast(result, equation.outvars[0])]


def _with(equation: core.JaxprEqn, **params: Any) -> core.JaxprEqn:
    return equation.replace(params={**equation.params, **params})


def _among(variables: set[core.Var], atoms: Sequence[Any]) -> list[bool]:
    return [isinstance(atom, core.Var) and atom in variables for atom in atoms]


def _chosen(variables: Sequence[core.Var], flags: Sequence[bool]) -> set[core.Var]:
    return {var for var, flag in zip(variables, flags, strict=True) if flag}


def _dtype_of(atom: Any) -> jnp.dtype:
    return atom.aval.dtype


def _is_float(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
