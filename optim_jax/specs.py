"""One record for each optimizer.

The registry, the command's options and help, the converter and the contract tests all read these
records, so an optimizer's own file says all that there is to say about it.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import optax

_Build = TypeVar("_Build", bound=Callable[..., optax.GradientTransformation])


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
        when_stale: The command's options for a server that takes 4 workers' pushes in turn.
        adaptive: Whether it divides its steps by the gradients' size. With many workers the
            command runs such a rule on the server, unless it is one of PyTorch's.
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
    when_stale: Mapping[str, Any] = dataclasses.field(default_factory=dict)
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
