"""What the rest of optim-jax knows of an optimizer: its record, and the bounds on its updates.

The registry, the command's options, the converter and the contract tests all read these
records, so an optimizer's own file says all that there is to say about it.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import optax

# An update of up to 1e4 times this rate is still far too small to overflow a float32 weight.
HIGHEST_RATE = 1e14
# Takes an optimizer's state, and the norms of the gradient and of the weights.
Bound: TypeAlias = Callable[[Any, jax.Array, jax.Array], jax.Array]
# The extra argument with which the step changes the rate: a function from the planned to the real.
AdjustRate: TypeAlias = Callable[[jax.Array], jax.Array] | None
_Build = TypeVar("_Build", bound=Callable[..., optax.GradientTransformation])


class Transformation(optax.GradientTransformationExtraArgs):
    """One of our own.

    Attributes:
        next_rate: A function from the state to the next update's rate. It is set only if no finite
            gradient can make an update over 1e4 times that rate. The step then watches the rate in
            place of the new weights, which saves it several passes over them.
        largest_update: A number that no element of the next update exceeds in size. While that is
            far from overflow, the step on a CPU updates in place and does not check the result.
    """

    next_rate: Callable[[Any], jax.Array] | None = None
    largest_update: Bound | None = None


def largest_update_of(tx: optax.GradientTransformation) -> Bound | None:
    """The ``largest_update`` of any transformation, if it has one."""
    return getattr(tx, "largest_update", None)


def as_transformation(
    init: optax.TransformInitFn,
    update: Callable[..., tuple[optax.Updates, Any]],
    next_rate: Callable[[Any], jax.Array] | None = None,
    largest_update: Bound | None = None,
) -> Transformation:
    """A transformation of ``update(grads, state, params, adjust_rate)``.

    Like Optax's optimizers, it ignores the extra arguments that are meant for others.
    """

    def lenient(
        grads: optax.Updates, state: Any, params: optax.Params | None = None, **extra_args: Any
    ) -> tuple[optax.Updates, Any]:
        return update(grads, state, params, extra_args.get("adjust_rate"))

    tx = Transformation(init, lenient)
    tx.next_rate = next_rate
    tx.largest_update = largest_update
    return tx


class TorchState(NamedTuple):
    """How PyTorch's ``state_dict`` holds an optimizer.

    Attributes:
        slots: For each of PyTorch's arrays, the field of our state that it goes into.
        present: Settings that all its parameter groups have, since the file names no class.
        absent: Settings that they lack, and that another optimizer's groups have.
        switches: For an array that is kept only if some setting is on, that setting.
        has_step: Whether PyTorch counts each parameter's steps.
        step_is_tensor: Whether it keeps that count as a tensor, and not as an integer.
        scalars: For each number that it keeps beside the count, the field of our state.
        reduced: For an array that is a mean over one of PyTorch's axes, that axis.
        is_elementwise: Whether the rule gives the same for any arrangement of the weights.
    """

    slots: Mapping[str, str]
    present: set[str]
    absent: set[str] = set()  # noqa: RUF012
    switches: Mapping[str, str] = {}
    has_step: bool = True
    step_is_tensor: bool = True
    scalars: Mapping[str, str] = {}
    reduced: Mapping[str, int] = {}
    is_elementwise: bool = True


@dataclasses.dataclass(frozen=True)
class OptimizerSpec:
    """What the rest of optim-jax knows of one optimizer.

    Attributes:
        name: Its name in ``make_optimizer``.
        build: Its constructor, whose first argument is the learning rate.
        command_names: Its names for ``--optimizer``, if they are other than ``name``.
        defaults: The arguments in which the command departs from the constructor's defaults. They
            were chosen on a validation split of BANKING77.
        presets: The arguments that take the place of ``defaults`` under a preset or an encoder.
        when_stale: The command's options for a server that takes 4 workers' pushes in turn. Without
            any, its workers average their gradients instead.
        adaptive: Whether it divides its steps by the gradients' size.
        needs_closure: Whether it evaluates the loss itself. It then takes no schedule.
        needs_matrices: Whether it takes no other weights. The command gives it the hidden layers'
            matrices, and the rest to AdamW at the same rate.
        examples: Sets of arguments, besides the rate, with which the contract tests build it.
        torch: Its state in PyTorch, for one that can be converted.
    """

    name: str
    build: Callable[..., optax.GradientTransformation]
    command_names: Sequence[str] = ()
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    presets: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    when_stale: Mapping[str, Any] | None = None
    adaptive: bool = False
    needs_closure: bool = False
    needs_matrices: bool = False
    examples: Sequence[Mapping[str, Any]] = ({},)
    torch: TorchState | None = None

    @property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """The constructor's arguments."""
        return inspect.signature(self.build).parameters

    @property
    def rate(self) -> str:
        """The name of the learning rate among them."""
        return next(iter(self.parameters))


SPECS: dict[str, OptimizerSpec] = {}


def optimizer(prefix: str = "", **fields: Any) -> Callable[[_Build], _Build]:
    """Decorate a constructor to record it, with the other fields of its :class:`OptimizerSpec`."""

    def record(build: _Build) -> _Build:
        spec = OptimizerSpec(prefix + build.__name__, build, **fields)
        SPECS[spec.name] = spec
        return build

    return record
