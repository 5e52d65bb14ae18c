"""A module as it was at the import, which can be run again without touching the user's.

A deep copy would not do: a model's hooks and lambdas would still refer to the original's modules.
So the modules themselves are given copies of their attributes for a while.
"""

import contextlib
import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from optim_jax._patterns import listing
from optim_jax.pytorch import tensors


class Snapshot:
    """The attributes of a model's modules, with copies of all tensors that are no parameters.

    Attributes:
        model: The model. Outside :meth:`installed`, it has the user's attributes.
        parameters: The user's own parameters, each under its first name.
        buffers: The copies of the buffers, likewise.
        persistent: The buffers that the ``state_dict`` has.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        if scripted := [
            k for k, x in model.named_modules() if isinstance(x, torch.jit.ScriptModule)
        ]:
            name = scripted[0] or "the model"
            raise ValueError(f"{name} is TorchScript: pass the module that it was made from")
        self.model = model
        self.parameters = dict(model.named_parameters())
        _check_parameters(self.parameters)
        _warn_of_pretrained_parts(model)
        self._kinds = {x: (x.shape, x.dtype, x.requires_grad) for x in model.parameters()}
        keep = _once(lambda x: x if x.requires_grad or x in self._kinds else _copy(x))
        self._states = [(module, _copied(vars(module), keep)) for module in model.modules()]
        self.buffers = {name: keep(x) for name, x in model.named_buffers()}
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        self.persistent = [name for name, x in model.named_buffers() if id(x) in saved]

    @contextlib.contextmanager
    def installed(
        self, training: bool, values: Callable[[torch.Tensor], torch.Tensor] | None
    ) -> Iterator[dict[str, Any]]:
        """Put the model back as it was, on the CPU and in one mode. Nothing that it does lasts.

        In training, the modules of a model that was in training mode keep their own modes.

        Args:
            training: The mode.
            values: Gives the tensor to use for each real parameter. Without it, all are empty.

        Yields:
            The parameters and buffers that it has meanwhile, by their first names.
        """

        @_once
        def replace(x: torch.Tensor) -> torch.Tensor:
            if values is not None and (x.requires_grad or x in self._kinds):
                return values(x.cpu())
            if x not in self._kinds:
                return _copy(x)
            shape, dtype, requires_grad = self._kinds[x]
            return torch.nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad)

        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.random.fork_rng([]))
            for x in self.parameters.values():  # a model's own train() may freeze some
                stack.callback(x.requires_grad_, x.requires_grad)
            for module, state in self._states:
                stack.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", _copied(state, replace))
            if not (training and self.model.training):
                self.model.train(training)
            yield {name: replace(x) for name, x in (self.parameters | self.buffers).items()}


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.detach().to("cpu", copy=True)


def _once(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], Any]:
    """The same result for the same tensor, so that tied ones stay tied."""
    results: dict[int, torch.Tensor] = {}

    def remembered(x: torch.Tensor) -> torch.Tensor:
        if id(x) not in results:
            results[id(x)] = function(x)
        return results[id(x)]

    return remembered


def _copied(value: Any, replace: Callable[[torch.Tensor], torch.Tensor], depth: int = 2) -> Any:
    """A module's attributes in new containers, with a replacement for each tensor."""
    if isinstance(value, torch.Tensor):
        return replace(value)
    if depth and type(value) in (dict, OrderedDict):
        return type(value)((key, _copied(x, replace, depth - 1)) for key, x in value.items())
    if depth and type(value) in (list, tuple):
        return type(value)(_copied(x, replace, depth - 1) for x in value)
    return copy.copy(value) if type(value) is set else value


def _check_parameters(parameters: dict[str, torch.nn.Parameter]) -> None:
    lazy = torch.nn.parameter.is_lazy
    if empty := [name for name, x in parameters.items() if lazy(x) or x.is_meta]:
        raise ValueError(
            f"{listing(empty)} have no values yet: load them, or call a lazy module once"
        )
    owners: dict[Any, str] = {}
    for name, x in parameters.items():
        first = owners.setdefault(tensors.identity(x), name)
        if first != name:
            raise ValueError(
                f"{first} and {name} share their memory, but are two parameters. To tie them, "
                "assign the parameter itself, as in head.weight = embedding.weight"
            )


def _warn_of_pretrained_parts(model: torch.nn.Module) -> None:
    """``from_pretrained`` gives a model in evaluation mode, and one that wraps it is not."""
    for name, module in model.named_modules() if model.training else ():
        is_trained = any(x.requires_grad for x in module.parameters())
        if hasattr(module, "from_pretrained") and is_trained and not module.training:
            warnings.warn(
                f"the model is in training mode but its {name} is not, so that part will train "
                "without dropout, as it would in PyTorch. Unless you mean that, call model.train()",
                stacklevel=5,
            )
            return
