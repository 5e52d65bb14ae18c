"""Other forms of the ordinary PyTorch code that ``torch.export`` refuses or gets wrong.

Each gives the results of the code that it stands for. They are in force only during an export.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_LIBRARY = torch.library.Library("optim_jax", "DEF")
_LIBRARY.define(
    "rnn(str kind, Tensor x, Tensor[] first, Tensor[] weights, Tensor? lengths, bool has_biases, "
    "int depth, float p, bool is_bidirectional) -> Tensor[]"
)
_LIBRARY.define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor frames, Tensor lengths, int blank) -> Tensor"
)
_RNNS = {getattr(torch, kind): kind for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_PACKS, _UNPACKS = (getattr(torch, f"_{name}_sequence") for name in ("pack_padded", "pad_packed"))
_METADATA = ("dim", "size", "dtype", "device", "shape", "ndim", "requires_grad", "is_cuda")


@torch.library.register_fake("optim_jax::rnn", lib=_LIBRARY)
def _rnn_results(kind: str, x: Tensor, first: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    features = first[0].shape[-1] * (1 + rest[-1])
    return [x.new_empty(*x.shape[:2], features), *map(torch.empty_like, first)]


@torch.library.register_fake("optim_jax::ctc_loss", lib=_LIBRARY)
def _ctc_result(log_probs: Tensor, *_: Any) -> Tensor:
    return log_probs.new_empty(log_probs.shape[1])


@contextlib.contextmanager
def exportable(model: nn.Module) -> Iterator[None]:
    """Call ``model`` in this context. Its modules get hooks, so they must be a snapshot's."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.register_forward_pre_hook(_not_causal("is_causal", 3), with_kwargs=True)
        elif isinstance(module, nn.TransformerDecoder):
            module.register_forward_pre_hook(_not_causal("tgt_is_causal", 6), with_kwargs=True)
        elif getattr(module, "num_batches_tracked", None) is not None and module.momentum is None:
            _average_by_count(module)
    before = dict(model.named_buffers(remove_duplicate=False))
    with _Functions():
        yield
    # The export forgets that a submodule has assigned to a buffer. One of a new shape is a cache.
    now = dict(model.named_buffers(remove_duplicate=False))
    assigned = {k: x for k, x in now.items() if k in before and x is not before[k]}
    for name, value in [(name, x.detach().clone()) for name, x in assigned.items()]:
        if value.shape == before[name].shape:
            before[name].copy_(value)


def _not_causal(name: str, position: int) -> Callable[..., Any]:
    """Unless it is told, a transformer reads its mask to learn whether it may skip some work."""

    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if len(args) > position:
            return (*args[:position], bool(args[position]), *args[position + 1 :]), kwargs
        return args, kwargs | {name: bool(kwargs.get(name))}

    return hook


def _average_by_count(norm: nn.Module) -> None:
    """With ``momentum=None``, batch norm reads its count as a Python number."""
    if not isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm):
        return
    before: list[Tensor] = []

    def remember(*_: Any) -> None:
        before[:] = norm.running_mean.clone(), norm.running_var.clone()

    def average(*_: Any) -> None:
        for old, new in zip(before, (norm.running_mean, norm.running_var), strict=True):
            new.copy_(old + (new - old) / norm.num_batches_tracked)

    if norm.training and norm.track_running_stats:
        norm.momentum = 1.0
        norm.register_forward_pre_hook(remember)
        norm.register_forward_hook(average)


class _Packing(NamedTuple):
    """The layout of a packed sequence. Its data keep their padding here, with time first."""

    lengths: Tensor
    steps: int


class _Longest(int):
    """Stands for the length of a packed sequence's longest row, which is not known yet."""


class _Functions(torch.overrides.TorchFunctionMode):
    """Sees each call of one of PyTorch's functions, and answers some in their place."""

    def __init__(self) -> None:
        super().__init__()
        # By the id of a tensor, the tensor itself and what is known of it.
        self._uniform: dict[int, Tensor] = {}
        self._batch_sizes: dict[int, tuple[Tensor, _Packing]] = {}
        self._packed: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = id(args[0]) if args else None
        if func in _RNNS:
            return self._rnn(_RNNS[func], *args)
        if func is _PACKS:
            return self._pack(*args)
        if func is _UNPACKS:
            return self._unpack(*args)
        if first in self._batch_sizes or any(id(x) in self._packed for x in args):
            return self._of_packed(func, args, kwargs)
        if func in (torch.tensor, torch.as_tensor) and args and _is_from_tolist(args[0]):
            return torch.stack([torch.tensor(number, **kwargs) for number in args[0]])
        if func in _REPLACEMENTS:
            return _REPLACEMENTS[func](*args, **kwargs)
        # Whisper, BART and others skip a layer if a draw is below a rate, which is usually 0.
        is_below = first in self._uniform and func in (Tensor.lt, Tensor.__lt__)
        if is_below and isinstance(args[1], int | float) and args[1] <= 0:
            return torch.tensor(False)
        result = func(*args, **kwargs)
        self._uniform.pop(id(result), None)  # it has been changed in place
        if func is torch.rand and not result.ndim:
            self._uniform[id(result)] = result
        return result

    def _rnn(self, kind: str, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
        """One operation for all forms. PyTorch's own are unrolled to learn their shapes."""
        if is_packed := id(args[0]) in self._batch_sizes:
            lengths, steps = self._batch_sizes[id(args[0])][1]
            x = x.unflatten(0, (steps, -1))
            args = (*args[1:], False)
        first, weights, has_biases, depth, p, training, is_bidirectional, batch_first = args
        x = x.transpose(0, 1) if batch_first else x
        first = list(first) if kind == "lstm" else [first]
        settings = has_biases, depth, p * training, is_bidirectional
        y, *last = torch.ops.optim_jax.rnn(
            kind, x, first, weights, lengths if is_packed else None, *settings
        )
        return self._as_data(y) if is_packed else y.transpose(0, 1) if batch_first else y, *last

    def _as_data(self, padded: Tensor) -> Tensor:
        data = padded.flatten(0, 1)
        self._packed[id(data)] = data
        return data

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        _holds((lengths > 0) & (lengths <= len(x)), "the lengths to pack are from 1 to the input's")
        sizes = lengths.new_zeros(len(x))
        self._batch_sizes[id(sizes)] = sizes, _Packing(lengths, len(x))
        return self._as_data(x), sizes

    def _unpack(
        self, data: Tensor, sizes: Tensor, batch_first: bool, value: float, total: int
    ) -> tuple[Tensor, Tensor]:
        lengths, steps = self._batch_sizes[id(sizes)][1]
        x = data.unflatten(0, (steps, -1))
        if isinstance(total, _Longest):
            message = "the longest row fills the input, as pad_packed_sequence has no total_length"
            _holds(lengths.max() == steps, message)
        x = torch.cat([x, x.new_zeros(total - steps, *x.shape[1:])])
        is_padding = torch.arange(int(total))[:, None] >= lengths
        x = x.masked_fill(is_padding.reshape(*x.shape[:2], *[1] * (x.ndim - 2)), value)
        return x.transpose(0, 1) if batch_first else x, lengths

    def _of_packed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What the recurrent layers and ``pad_packed_sequence`` ask of a packed sequence."""
        if id(args[0]) in self._batch_sizes and args[1:] == (0,):
            lengths, steps = self._batch_sizes[id(args[0])][1]
            if func in (Tensor.__getitem__, Tensor.size):
                return _Longest(steps) if func is Tensor.size else len(lengths)
        if getattr(getattr(func, "__self__", func), "__name__", None) in _METADATA:
            return func(*args, **kwargs)
        raise NotImplementedError(
            "the size of a packed sequence's data depends on its lengths. Give the sequence only "
            "to recurrent layers, and work on the result of pad_packed_sequence"
        )


def _is_from_tolist(x: Any) -> bool:
    return isinstance(x, list) and any(isinstance(number, torch.SymInt) for number in x)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """PyTorch's own reads the lengths as Python numbers."""
    frames, lengths = (torch.as_tensor(x).reshape(-1) for x in (input_lengths, target_lengths))
    with_rows = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    losses = torch.ops.optim_jax.ctc_loss(with_rows, targets, frames, lengths, blank)
    losses = losses.masked_fill(losses.isinf(), 0) if zero_infinity else losses
    if reduction == "none":
        return losses.reshape(log_probs.shape[1:-1])
    return losses.sum() if reduction == "sum" else (losses / lengths.clamp(min=1)).mean()


def _gaussian_nll_loss(
    mean: Tensor,
    target: Tensor,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """PyTorch's own branches on whether any variance is negative."""
    var = torch.as_tensor(var, dtype=mean.dtype)
    var = var[..., None] if var.shape == mean.shape[:-1] else var
    _holds(var >= 0, "no variance is negative")
    var = var + (var.clamp(min=eps) - var).detach()
    losses = (var.log() + (mean - target) ** 2 / var + full * math.log(2 * math.pi)) / 2
    return losses if reduction == "none" else getattr(losses, reduction)()


def _holds(flags: Tensor, message: str) -> bool:
    """Leave an assertion to the graph."""
    torch._assert_async(flags.all(), message)  # noqa: SLF001
    return True


def _detach_in_place(x: Tensor) -> Tensor:
    """The export would drop it."""
    return x.copy_(x.detach().clone()) if x.requires_grad else x


def _set_data(x: Tensor, value: Tensor) -> None:
    x.detach().copy_(value.detach())


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.ctc_loss: _ctc_loss,
    functional.gaussian_nll_loss: _gaussian_nll_loss,
    torch._is_all_true: partial(_holds, message="a distribution is valid"),  # noqa: SLF001
    Tensor.data.__get__: Tensor.detach,
    Tensor.data.__set__: _set_data,
    Tensor.detach_: _detach_in_place,
}
