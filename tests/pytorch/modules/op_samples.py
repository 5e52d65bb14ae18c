"""Running PyTorch's own samples of an operation through the export and our rules."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree

from optim_jax.pytorch.tracing.arguments import Arguments
from optim_jax.pytorch.tracing.check import SameDraws
from optim_jax.pytorch.tracing.export import Graphs
from optim_jax.pytorch.tracing.snapshot import Snapshot


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db}


class Samples(torch.nn.Module):
    """Calls an operation on several samples at once. Their tensors are its inputs."""

    def __init__(self, info, samples):
        super().__init__()
        self.op = info.op
        self.leaves, self.structure = _pytree.tree_flatten(
            [(x.input, list(x.args), x.kwargs) for x in samples], lambda x: type(x) is torch.Size
        )
        self.tensors = [x.contiguous() for x in self.leaves if torch.is_tensor(x)]

    def forward(self, *tensors):
        remaining = iter(x.clone() for x in tensors)  # some operations change their arguments
        leaves = [next(remaining) if torch.is_tensor(x) else x for x in self.leaves]
        calls = _pytree.tree_unflatten(leaves, self.structure)
        return _pytree.tree_leaves([self.op(x, *args, **kwargs) for x, args, kwargs in calls])


def samples_of(info, dtype, most, is_wanted=lambda sample: True):
    """Up to ``most`` samples, spread over all that there are."""
    torch.manual_seed(0)
    has_gradient = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
    every = list(filter(is_wanted, info.sample_inputs("cpu", dtype, has_gradient)))
    return [every[i] for i in sorted({*np.linspace(0, len(every) - 1, most).astype(int)})]


def compare(info, samples, *, at_kinks=False, tolerance=1e-9):
    """Assert that the results and their gradients are PyTorch's, and return the graph.

    ``at_kinks`` also tries whole numbers, which meet bounds and tie with each other.
    """
    model = Samples(info, samples).eval()
    floats = [i for i, x in enumerate(model.tensors) if x.requires_grad]
    tensors = (*(x.detach() for x in model.tensors), torch.zeros(1))
    graph, _ = Graphs(Snapshot(model), Arguments(model, tensors))(tensors, False)

    @jax.jit
    def ours(arrays, slopes):
        def total(own):
            inputs = [own.get(i, x) for i, x in enumerate(arrays)]
            outputs = graph(inputs, {}, jax.random.key(0), keeps_all=True).output
            return sum((jnp.sum((outputs[i] * x).real) for i, x in slopes.items()), 0.0), outputs

        return jax.grad(total, has_aux=True)({i: arrays[i] for i in floats})

    for rounds in (False, True) if at_kinks else (False,):
        inputs = [x.round() if rounds and x.is_floating_point() else x.clone() for x in tensors]
        arrays = [x.resolve_conj().numpy().copy() for x in inputs]
        with warnings.catch_warnings(action="ignore"), SameDraws():
            outputs = model(*(x.requires_grad_(i in floats) for i, x in enumerate(inputs)))
        ends = {i: x for i, x in enumerate(outputs) if getattr(x, "requires_grad", False)}
        slopes = {i: torch.randn_like(x) for i, x in ends.items()}
        gradients, results = ours(arrays, {i: x.numpy(force=True) for i, x in slopes.items()})
        close = functools.partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance)
        for i, (result, output) in enumerate(zip(results, outputs, strict=True)):
            expected = torch.as_tensor(output).numpy(force=True)
            close(result, expected, strict=True, err_msg=f"result {i}, rounded: {rounds}")
        if ends:
            sum((x * slopes[i]).real.sum() for i, x in ends.items()).backward()
        for i in floats if ends else ():
            expected = np.zeros_like(arrays[i]) if inputs[i].grad is None else inputs[i].grad
            expected = torch.as_tensor(expected).to_dense().numpy(force=True)
            is_finite = np.isfinite(expected)
            own = np.where(is_finite, np.conj(gradients[i]), expected)
            close(own, expected, err_msg=f"gradient {i}, rounded: {rounds}")
    return graph
