"""A model's weights: pairing a ``state_dict`` with the leaves of a pytree, and copying them.

PyTorch flattens an image channel by channel, and Flax pixel by pixel, unless the model moves the
axes itself. No shape tells which, so only the caller can say.
"""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optim_jax._patterns import Patterns, listing
from optim_jax._trees import PyTree, path_name
from optim_jax.pytorch import tensors
from optim_jax.pytorch.conversion import layers, naming
from optim_jax.pytorch.conversion.mapping import TensorMapping, unchanged
from optim_jax.pytorch.conversion.naming import Parts, Paths, parts
from optim_jax.pytorch.layout import Rearrange, conv_transpose, is_kernel, to_kernel

_COLOURS = (1, 3)
Layout: TypeAlias = Callable[[np.ndarray], Any]  # gives an array, or one for each of some paths
_Layouts: TypeAlias = dict[str, dict[str, Rearrange]]  # by PyTorch's name, and then by path


class _Layer(NamedTuple):
    name: str
    inputs: int
    outputs: int
    window: tuple[int, ...]
    is_transposed: bool


def _doubts_about_flattening(
    mappings: Mapping[str, TensorMapping], transposed: Collection[str], custom: Collection[str]
) -> list[str]:
    """A message for each such layer that lacks a layout. ``mappings`` are in the model's order."""
    layers = [
        _layer(name, mapping.shape, name in transposed)
        for name, mapping in mappings.items()
        if len(mapping.shape) > 1 and is_kernel(mapping.paths[0])
    ]
    messages = []
    for linear, conv, reads in _suspects(layers):
        mapping = mappings[linear.name]
        size = linear.inputs if reads else linear.outputs
        if len(mapping.paths) > 1 or (linear.name in custom and mapping.is_usual()):
            continue
        order = list(mappings)
        first, last = sorted([order.index(linear.name), order.index(conv.name)])
        vectors = [name for name in order[first:last] if mappings[name].shape == (size,)]
        bias = linear.name.removesuffix("weight") + "bias"
        vectors = [name for name in vectors if name != bias]
        if not reads and bias in mappings:
            vectors.append(bias)
        names = [name for name in (linear.name, *vectors) if name not in custom]
        if not names:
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
        before = layers[:index]
        after = layers[index + 1 :]
        if source := _source(linear, before, after):
            yield linear, source, True
        elif sink := _sink(linear, before, after):
            yield linear, sink, False


def _source(linear: _Layer, before: Sequence[_Layer], after: Sequence[_Layer]) -> _Layer | None:
    size = linear.inputs
    others = [*before, *after]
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


class Matching(NamedTuple):
    """The mapping of each PyTorch name, and the names on both sides that the caller left out."""

    mappings: dict[str, TensorMapping]
    ignored_names: set[str]
    ignored_paths: set[str]


def match(
    weights: Mapping[str, Any],
    leaves: Mapping[str, Any],
    rename: Mapping[str, str],
    layouts: Mapping[str, Layout],
    ignore: Patterns,
    modules: Mapping[str, Any],
) -> Matching:
    """Map ``weights`` to ``leaves``, or raise one error that lists everything that is amiss.

    ``modules`` has those of a live model, by their names.
    """
    ignored = naming.select_names("ignore", ignore, [*weights, *leaves])
    custom = {
        name: layout
        for pattern, layout in reversed(list(layouts.items()))
        for name in naming.select_names("layouts", pattern, weights)
    }
    shapes = {name: tuple(np.shape(value)) for name, value in weights.items()}
    wanted = naming.spellings(weights, rename)
    divided = _divided(custom, shapes, wanted, leaves)
    as_kernels = layers.stored_as_kernels(modules, weights)
    whole = _whole(divided, custom, as_kernels, shapes, wanted, leaves)
    transposed = _transposed(whole, shapes, modules, leaves)
    flags = {name: flag for name, flag in transposed.items() if name not in custom}
    for name, flag in flags.items():
        whole[name] = dict.fromkeys(whole[name], conv_transpose(bool(flag)))
    packed = _packed(divided | whole, custom, shapes, wanted, leaves)
    found = divided | whole | packed

    # To ignore one side of a pair is to ignore both, but one term of a sum may go alone.
    shared = {path for name in packed if name not in ignored for path in packed[name]}
    ignored_paths = {path for name in found if name in ignored for path in found[name]} - shared
    ignored_paths |= {path for path in leaves if path in ignored}
    ignored_names = {n for n in weights if n in ignored or ignored_paths & set(found.get(n, ()))}

    mappings = {
        name: TensorMapping(
            shapes[name], own, any(jnp.result_type(leaves[p]).kind == "c" for p in own)
        )
        for name in weights
        if name not in ignored_names and (own := found.get(name))
    }
    mappings |= _sums(mappings, packed)
    problems = [x for n in mappings if (x := _misfit(n, mappings[n], leaves, n in custom))]
    doubts = _doubt_about_squares(mappings, leaves, custom, modules)
    doubts += _doubt_about_windows(
        [n for n, flag in flags.items() if flag is None and n in mappings]
    )
    if not problems:
        doubts += _doubts_about_flattening(mappings, transposed, custom)
    left_over = _tie(weights, mappings, ignored_names)

    taken = ignored_paths | {path for mapping in mappings.values() for path in mapping.paths}
    if missing := [path for path in leaves if path not in taken]:
        problems.append(f"missing from PyTorch's weights: {listing(missing)}")
    if left_over:
        problems.append(f"left over in PyTorch's weights: {listing(left_over)}")
    if any(name.endswith("running_mean") for name in left_over):
        problems.append("running statistics belong in model_state=")
    if any(layers.is_recurrent_bias(name) and layers.twin(name) in packed for name in left_over):
        problems.append(
            "a GRU needs a bias on its hidden state too, which nnx.GRUCell lacks: set "
            "cell.dense_h = nnx.Linear(hidden, 3 * hidden, rngs=rngs)"
        )
    elif missing or left_over:
        problems.append("pair names with rename=, or leave them out with ignore=")
    if problems or doubts:
        raise ValueError("\n  ".join(["the weights do not match:", *problems, *doubts]))
    return Matching(mappings, ignored_names, ignored_paths)


def _divided(
    custom: Mapping[str, Layout],
    shapes: Mapping[str, tuple[int, ...]],
    wanted: Mapping[str, list[Parts]],
    leaves: Mapping[str, Any],
) -> _Layouts:
    """The tensors whose layouts name their leaves, from the tensor's module or one above it."""
    paths = Paths(leaves)
    result = _Layouts()
    for name, layout in custom.items():
        try:
            pieces = layout(np.broadcast_to(0, shapes[name]))
        except (ValueError, IndexError, TypeError) as error:
            raise ValueError(
                f"the layout of {name} fails on its shape {shapes[name]}: {error}"
            ) from error
        if isinstance(pieces, tuple | list) or (isinstance(pieces, Mapping) and not pieces):
            raise ValueError(
                f"the layout of {name} must give an array, or a dict of paths to arrays"
            )
        for key in pieces if isinstance(pieces, Mapping) else ():
            modules = (own[:n] for own in wanted[name] for n in reversed(range(len(own))))
            options = filter(None, (paths.find(*module, *parts(str(key))) for module in modules))
            path = next(options, None)
            if path is None:
                raise ValueError(f"the layout of {name} gives {key!r}, which is no path here")
            result.setdefault(name, {})[path] = partial(_piece, layout, key)
    return result


def _piece(layout: Layout, key: str, tensor: np.ndarray) -> np.ndarray:
    return layout(tensor)[key]


def _whole(
    done: _Layouts,
    custom: Mapping[str, Layout],
    as_kernels: Collection[str],
    shapes: Mapping[str, tuple[int, ...]],
    wanted: Mapping[str, list[Parts]],
    leaves: Mapping[str, Any],
) -> _Layouts:
    """The tensors that have one leaf of their name."""
    names = {name: own for name, own in wanted.items() if name not in done}
    result = {}
    for name, path in naming.find_paths(names, _free(leaves, done)).items():
        is_ready = name in as_kernels or parts(name)[-1] == "kernel"
        usual = unchanged if is_ready else layers.layout_of(path, shapes[name], leaves[path])
        result[name] = {path: custom.get(name, usual)}
    return result


def _transposed(
    whole: _Layouts,
    shapes: Mapping[str, tuple[int, ...]],
    modules: Mapping[str, Any],
    leaves: Mapping[str, Any],
) -> dict[str, bool | None]:
    """The weights of transposed convolutions, each with Flax's ``transpose_kernel`` if known."""
    result = {}
    for name, (path,) in whole.items():
        module = modules.get(name.rpartition(".")[0])
        if layers.is_transposed_weight(name, shapes, module, path, leaves[path]):
            result[name] = layers.transpose_kernel(shapes[name], leaves[path])
    return result


def _packed(
    done: _Layouts,
    custom: Collection[str],
    shapes: Mapping[str, tuple[int, ...]],
    wanted: Mapping[str, list[Parts]],
    leaves: Mapping[str, Any],
) -> _Layouts:
    """The tensors of attention and of recurrent layers."""
    free = Paths(_free(leaves, done))
    result = {}
    for name in (name for name in wanted if name not in done and name not in custom):
        options = (layers.packed(own, shapes[name], free, leaves) for own in wanted[name])
        if own := next(filter(None, options), None):
            result[name] = own
    return result


def _free(leaves: Collection[str], done: _Layouts) -> list[str]:
    taken = {path for own in done.values() for path in own}
    return [path for path in leaves if path not in taken]


def _sums(
    mappings: Mapping[str, TensorMapping], packed: Collection[str]
) -> dict[str, TensorMapping]:
    """Mark the pairs of biases that meet in some leaves."""
    result = {}
    for name in filter(layers.is_recurrent_bias, packed):
        if name in mappings and (other := mappings.get(layers.twin(name))):
            sums = frozenset(mappings[name].paths) & frozenset(other.paths)
            is_addend = bool(sums) and parts(name)[-1].startswith("bias_hh")
            result[name] = mappings[name]._replace(sums=sums, is_addend=is_addend)
    return result


def _tie(
    weights: Mapping[str, Any], mappings: dict[str, TensorMapping], ignored: Collection[str]
) -> list[str]:
    """Give a tensor's other names its mapping, and return the names that are still without one."""
    tied = {tensors.identity(weights[name]): mapping for name, mapping in mappings.items()}
    left_over = []
    for name, value in weights.items():
        if name in mappings or name in ignored or parts(name)[-1] == "num_batches_tracked":
            continue
        if mapping := tied.get(tensors.identity(value)):
            mappings[name] = mapping
        else:
            left_over.append(name)
    return left_over


def _misfit(
    name: str, mapping: TensorMapping, leaves: Mapping[str, Any], is_custom: bool
) -> str | None:
    if is_custom:
        positions = np.concatenate([x.ravel() for x in mapping.positions().values()])
        if not np.array_equal(np.sort(positions), np.arange(math.prod(mapping.shape))):
            return f"the layout of {name} must only rearrange its elements"
    for path, piece in mapping.to_jax(np.broadcast_to(0, mapping.shape)).items():
        if piece.shape != jnp.shape(leaves[path]):
            return (
                f"{name} has shape {mapping.shape}, which becomes {piece.shape}, "
                f"but {path} has shape {jnp.shape(leaves[path])}"
            )
    return None


def _doubt_about_windows(names: list[str]) -> list[str]:
    if not names:
        return []
    layouts = ", ".join(f"{name!r}: pytorch.conv_transpose()" for name in names)
    return [
        f"the layout of the transposed convolution's {listing(names)} depends on transpose_kernel "
        f"in Flax's layer, which no shape shows. For its default, pass layouts={{{layouts}}}, and "
        "otherwise conv_transpose(transpose_kernel=True)"
    ]


def _doubt_about_squares(
    mappings: Mapping[str, TensorMapping],
    leaves: Mapping[str, Any],
    custom: Collection[str],
    modules: Mapping[str, Any],
) -> list[str]:
    """Where some matrices are stored as Flax's are, a square one may be too, and no shape tells."""
    squares = []
    ready = []
    for name, mapping in mappings.items():
        (path, layout), *others = mapping.layouts.items()
        if others or len(mapping.shape) != 2 or parts(path)[-1] != "kernel":
            continue
        if mapping.shape[0] == mapping.shape[1]:
            is_linear = type(modules.get(name.rpartition(".")[0])).__name__ == "Linear"
            squares += [name] * (layout is to_kernel and not is_linear)
        elif jnp.shape(leaves[path]) == mapping.shape and (name in custom or layout is to_kernel):
            ready.append(name)
    if not squares or not ready:
        return []
    return [
        f"PyTorch stores {listing(ready)} as (in, out), so it may store the square "
        f"{listing(squares)} like that too, and not as (out, in). Say which in layouts=, "
        "with np.asarray or np.transpose"
    ]


def leaves_of(params: PyTree, model_state: PyTree) -> dict[str, Any]:
    """The leaves of both trees by their paths."""
    leaves: dict[str, Any] = {}
    for tree in params, model_state:
        for path, leaf in jax.tree.leaves_with_path(tree):
            name = path_name(path)
            if name in leaves:
                raise ValueError(f"{name} occurs twice in params and model_state")
            leaves[name] = leaf
    return leaves


def addends_of(
    weights: Mapping[str, Any], mappings: Mapping[str, TensorMapping]
) -> dict[str, np.ndarray]:
    """For each leaf that is a sum of two tensors' pieces, the second of them."""
    return {
        path: piece
        for name, mapping in mappings.items()
        if mapping.is_addend
        for path, piece in mapping.to_jax(tensors.to_numpy(weights[name])).items()
        if path in mapping.sums
    }


def import_weights(
    weights: Mapping[str, Any], mappings: Mapping[str, TensorMapping], leaves: Mapping[str, Any]
) -> dict[str, Any]:
    """``leaves`` with PyTorch's values, each in its own dtype and placement."""
    result = dict(leaves)
    addends = addends_of(weights, mappings)
    sources: dict[str, str] = {}
    for name, mapping in mappings.items():
        for path, piece in mapping.to_jax(tensors.to_numpy(weights[name])).items():
            if mapping.is_addend and path in mapping.sums:
                continue
            first = sources.setdefault(path, name)
            if first == name:
                value = piece + addends[path] if path in mapping.sums else piece
                result[path] = tensors.to_jax(value, leaves[path], name)
                layers.note(result[path], layers.settings_of(leaves[path]))  # for the way back
            elif not _equal(weights[first], weights[name]):
                raise ValueError(f"{first} and {name} are both {path}, but their values differ")
    return result


def export_weights(
    weights: Mapping[str, Any],
    mappings: Mapping[str, TensorMapping],
    leaves: Mapping[str, Any],
    addends: Mapping[str, Any],
) -> dict[str, Any]:
    """``weights`` with our values. A sum's second term is in ``addends``, or stays as it is."""
    addends = addends_of(weights, mappings) | dict(addends)
    # A copy keeps the module versions that PyTorch attaches to a state_dict.
    result = copy.copy(weights) if isinstance(weights, dict) else dict(weights)
    sources: dict[Any, str] = {}
    for name, mapping in mappings.items():
        whole = mapping.to_torch(mapping.terms(leaves, addends))
        value = tensors.to_weight(whole, weights[name], mapping.paths[0])
        first = sources.setdefault(tensors.identity(weights[name]), name)
        if first != name and not _equal(result[first], value):
            raise ValueError(
                f"{first} and {name} are tied in PyTorch, but their values differ here"
            )
        result[name] = value if first == name else result[first]
    return result


def _equal(a: Any, b: Any) -> bool:
    return np.array_equal(tensors.to_numpy(a), tensors.to_numpy(b), equal_nan=True)
