"""Linear layers that may read or write a flattened image.

PyTorch flattens an image channel by channel, and Flax pixel by pixel, unless the model moves the
axes itself. No shape tells which, so only the caller can say.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from optim_jax.pytorch.conversion.links import Link
from optim_jax.pytorch.layout import is_kernel

_COLOURS = (1, 3)


class _Layer(NamedTuple):
    name: str
    inputs: int
    outputs: int
    window: tuple[int, ...]
    is_transposed: bool


def doubts(
    links: Mapping[str, Link], transposed: Collection[str], custom: Collection[str]
) -> list[str]:
    """A message for each such layer that lacks a layout. ``links`` are in the model's order."""
    layers = [
        _layer(name, link.shape, name in transposed)
        for name, link in links.items()
        if len(link.shape) > 1 and is_kernel(link.paths[0])
    ]
    messages = []
    for linear, conv, reads in _suspects(layers):
        link, size = links[linear.name], linear.inputs if reads else linear.outputs
        if len(link.paths) > 1 or (linear.name in custom and link.is_usual()):
            continue
        order = list(links)
        first, last = sorted([order.index(linear.name), order.index(conv.name)])
        vectors = [name for name in order[first:last] if links[name].shape == (size,)]
        bias = linear.name.removesuffix("weight") + "bias"
        vectors = [name for name in vectors if name != bias]
        if not reads and bias in links:
            vectors.append(bias)
        if not (names := [name for name in (linear.name, *vectors) if name not in custom]):
            continue
        layout = f"after_flatten({conv.outputs})" if reads else f"before_unflatten({conv.inputs})"
        messages.append(
            f"{linear.name} may {'read' if reads else 'write'} the flattened channels of "
            f"{conv.name}, which PyTorch orders channel by channel and Flax pixel by pixel. If so, "
            f"pass {_layouts(names, f'pytorch.{layout}')}. If not, or if the model here keeps "
            f"PyTorch's order, pass {_layouts(names, 'np.transpose')}"
        )
    return messages


def _layer(name: str, shape: tuple[int, ...], is_transposed: bool) -> _Layer:
    outputs, inputs = shape[1::-1] if is_transposed else shape[:2]
    return _Layer(name, inputs, outputs, shape[2:], is_transposed)


def _layouts(names: Sequence[str], function: str) -> str:
    return "layouts={" + ", ".join(f"{name!r}: {function}" for name in names) + "}"


def _suspects(layers: Sequence[_Layer]) -> Iterator[tuple[_Layer, _Layer, bool]]:
    """Each linear layer with its convolution, and whether it reads the image or writes it."""
    for index, linear in enumerate(layers):
        if linear.window:
            continue
        before, after = layers[:index], layers[index + 1 :]
        if source := _source(linear, before, after):
            yield linear, source, True
        elif sink := _sink(linear, before, after):
            yield linear, sink, False


def _source(linear: _Layer, before: Sequence[_Layer], after: Sequence[_Layer]) -> _Layer | None:
    size, others = linear.inputs, [*before, *after]
    if _joins_pooled_convolutions(size, before):
        return None
    # Several heads may read one image.
    earlier = [x for x in before if x.window or x.inputs != size or x.outputs == size]
    if earlier and earlier[-1].window and _is_image(size, earlier[-1].outputs):
        return earlier[-1]
    # A model may list its layers in any order, and then no other one gives this many numbers.
    if all(x.outputs != size and not _is_recurrent(x, size) for x in others):
        return next((x for x in others[::-1] if x.window and _is_image(size, x.outputs)), None)
    return None


def _sink(linear: _Layer, before: Sequence[_Layer], after: Sequence[_Layer]) -> _Layer | None:
    size = linear.outputs
    channels = [x.outputs for x in before if x.window][-1:]
    if size in channels:  # it gates or mixes the channels of that convolution
        return None
    options = list(after[:1])
    if all(x.inputs != size for x in (*before, *after)):
        made = {x.outputs for x in (*before, *after)}
        options += [x for x in (*after, *before) if x.is_transposed and x.inputs not in made]
    for conv in options:
        reads_picture = conv.inputs in _COLOURS and not conv.is_transposed
        if conv.window and _is_image(size, conv.inputs) and not reads_picture:
            return conv
    return None


def _is_image(size: int, channels: int) -> bool:
    return 1 < channels < size and not size % channels


def _is_recurrent(layer: _Layer, size: int) -> bool:
    return "weight_hh" in layer.name and size in (layer.inputs, 2 * layer.inputs)


def _joins_pooled_convolutions(size: int, before: Sequence[_Layer]) -> bool:
    """A text CNN joins the channels of convolutions of several widths over the same input."""
    parallel = [x for x in before if x.window and x.inputs == before[-1].inputs]
    is_each_different = len({x.window for x in parallel}) == len(parallel) > 1
    return is_each_different and size == sum(x.outputs for x in parallel)
