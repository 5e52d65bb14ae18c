"""Each operation against PyTorch's own samples of it, in float64, with its gradient."""

import os

import jax
import numpy as np
import pytest
import torch
from scipy import stats
from torch.nn import functional

from optim_jax import pytorch
from tests.pytorch.modules.op_samples import compare, op_infos, samples_of

pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("x64")]
MOST_SAMPLES = int(os.environ.get("OP_SAMPLES", 5))  # for each operation; PyTorch has up to 500

FUNCTIONS = """
    __getitem__ __radd__ __rdiv__ __rmul__ __rpow__ __rsub__ abs acos acosh add addbmm addcdiv
    addcmul addmm addmv all amax amin aminmax angle any arange argmax argmin argsort as_strided asin
    asinh atan atan2 atanh baddbmm bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor bmm bmm.triton_optimized bool broadcast_tensors bucketize cat
    cdist ceil chunk clamp clamp_max clamp_min clone complex conj constant_pad_nd contiguous
    copysign cos cosh cross cummax cummin cumprod cumsum diag diag_embed diagonal diagonal_scatter
    diff digamma dist div.floor_rounding div.no_rounding_mode div.trunc_rounding dot einsum eq erf
    erfc erfinv exp exp2 expand expm1 eye fft.fft fft.fft2 fft.fftshift fft.ifft fft.irfft
    fft.irfft2 fft.rfft fft.rfft2 fft.rfftn fill flatten flip float float_power floor floor_divide
    fmax fmin fmod frac full full_like gather gcd ge grid_sampler_2d gt hypot i0
    imag index_add index_copy index_fill index_put index_reduce.amax index_reduce.amin
    index_reduce.mean index_select isclose isfinite isin isinf isnan istft item kthvalue lcm ldexp
    le lerp lgamma linalg.cholesky linalg.det linalg.eigvalsh linalg.inv linalg.matrix_norm
    linalg.norm linalg.slogdet linalg.solve linalg.solve_triangular linalg.svdvals
    linalg.vector_norm linspace log log10 log1p log2 log_softmax logaddexp logaddexp2 logcumsumexp
    logdet logical_and logical_not logical_or logical_xor logit logsumexp long lt masked_fill
    masked_scatter matmul matrix_exp max.binary max.reduction_no_dim max.reduction_with_dim maximum
    mean median meshgrid.list_of_tensors meshgrid.variadic_tensors min.binary min.reduction_no_dim
    min.reduction_with_dim minimum mm movedim mul mv nan_to_num nanmean nansum narrow ne neg
    new_zeros norm norm.fro norm.inf norm.nuc ones ones_like outer permute polar pow prod quantile
    real reciprocal remainder renorm repeat repeat_interleave reshape roll round round.decimals_3
    rsqrt rsub scalar_tensor scatter scatter_add scatter_reduce.amax scatter_reduce.amin
    scatter_reduce.mean scatter_reduce.sum searchsorted select select_scatter sgn sigmoid sign
    signbit sin sinc sinh slice slice_scatter softmax sort special.i0e special.i1 special.i1e
    special.log_ndtr special.ndtr special.ndtri split split.list_args split_with_sizes sqrt square
    squeeze stack std std_mean stft sub sum t take take_along_dim tan tanh tensor_split tensordot
    tile to topk trace transpose trapezoid tril tril_indices triu triu_indices trunc unbind
    unflatten unravel_index unsafe_chunk unsafe_split unsqueeze var var_mean view view_as_complex
    view_as_real where xlogy zero_ zeros zeros_like unfold
""".split()
LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d alpha_dropout avg_pool1d avg_pool2d avg_pool3d
    batch_norm bilinear binary_cross_entropy binary_cross_entropy_with_logits celu channel_shuffle
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d cosine_embedding_loss
    cosine_similarity cross_entropy ctc_loss dropout dropout2d elu embedding embedding_bag
    gaussian_nll_loss gelu glu grid_sample group_norm hardshrink hardsigmoid hardswish hardtanh
    hinge_embedding_loss huber_loss instance_norm interpolate.area interpolate.bicubic
    interpolate.bilinear interpolate.linear interpolate.nearest interpolate.nearest-exact
    interpolate.trilinear kl_div l1_loss layer_norm leaky_relu linear local_response_norm logsigmoid
    margin_ranking_loss max_pool1d max_pool2d max_pool3d max_unpool1d max_unpool2d max_unpool3d mish
    mse_loss multi_head_attention_forward multi_margin_loss multilabel_margin_loss
    multilabel_soft_margin_loss nll_loss normalize one_hot pad.circular pad.constant pad.reflect
    pad.replicate pad.replicate_negative pairwise_distance pdist pixel_shuffle pixel_unshuffle
    poisson_nll_loss prelu relu relu6 rms_norm rrelu scaled_dot_product_attention selu silu
    silu.complex smooth_l1_loss soft_margin_loss softmin softplus softshrink softsign tanhshrink
    threshold triplet_margin_loss unfold
""".split()
# On whole numbers these are singular, or PyTorch leaves the order or the gradient of ties open.
NOT_AT_KINKS = """
    clamp digamma index_reduce.amax index_reduce.amin kthvalue linalg.inv linalg.solve polar topk
    ctc_loss multi_margin_loss multilabel_margin_loss pdist scatter_reduce.amax scatter_reduce.amin
""".split()
# Other samples change a weight, have a shape that depends on the data, or need a gradient that JAX
# lacks.
SAMPLES = {
    "embedding": lambda x: x.kwargs.get("max_norm") is None,
    "embedding_bag": lambda x: x.kwargs.get("max_norm") is None,
    "one_hot": lambda x: x.kwargs["num_classes"] > 0,
    "narrow": lambda x: not torch.is_tensor(x.args[1]),
    "tensor_split": lambda x: not torch.is_tensor(x.args[0]),
    "repeat_interleave": lambda x: "output_size" in x.kwargs or type(x.kwargs["repeats"]) is int,
    "scatter": lambda x: x.kwargs.get("reduce") != "multiply",
}


@pytest.mark.parametrize("full_name", FUNCTIONS + [f"nn.functional.{name}" for name in LAYERS])
def test_results_and_gradients(full_name):
    info, name = op_infos()[full_name], full_name.removeprefix("nn.functional.")
    kinds = torch.float64, torch.int64, torch.complex128
    dtype = next(x for x in kinds if x in info.supported_dtypes("cpu"))
    samples = samples_of(info, dtype, MOST_SAMPLES, SAMPLES.get(name, lambda sample: True))
    compare(info, samples, at_kinks=name not in NOT_AT_KINKS)


@pytest.mark.parametrize(
    "name",
    "add cat clamp cumsum div.floor_rounding div.trunc_rounding div.no_rounding_mode pow remainder "
    "fmod scatter_reduce.amax scatter_reduce.mean scatter_reduce.prod sign sum where".split(),
)
def test_whole_numbers(name):
    info = op_infos()[name]
    compare(info, samples_of(info, torch.int64, MOST_SAMPLES), tolerance=1e-6)


@pytest.mark.parametrize("name", "abs conj imag mul real view_as_real fft.fft fft.irfft".split())
def test_complex_numbers(name):
    info = op_infos()[name]
    compare(info, samples_of(info, torch.complex128, MOST_SAMPLES))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def resized(**options):
    return lambda x: functional.interpolate(x, **options)


def assigned(x):
    y = x.clone()
    y[0, :, 1:5:2] = x[1, :, :2]
    y[y > 1] = 0.5
    y[:, x[0, :, 0, 0] > 0] = x[0, 0, 0]
    y[1, 1].diagonal().fill_(2)
    return y.masked_fill_(x.lt(-1), x.max().item())


@pytest.mark.parametrize(
    "function",
    [
        resized(size=(4, 11), mode="bilinear", antialias=True),
        resized(scale_factor=0.6, mode="bicubic", antialias=True),
        resized(scale_factor=(2, 1.7), mode="nearest-exact"),
        lambda x: functional.interpolate(x.repeat(1, 1, 1, 40).flatten(2), 700, mode="linear"),
        lambda x: functional.fold(x.flatten(1, 2)[:, :20, :6], (3, 4), 2),
        lambda x: functional.lp_pool2d(x.abs(), 3, 2),
        lambda x: functional.avg_pool2d(x, 3, 2, 1, True, divisor_override=5),
        lambda x: functional.conv2d(x[..., :2, :2], x.repeat(2, 1, 1, 1)[..., :3, :3], padding=1),
        lambda x: (x.long() & 3 | 4 ^ (x > 0)) << 1 >> 1,
        lambda x: x.float().view(torch.int32),
        lambda x: torch.distributions.Normal(x[0], x[1].exp()).log_prob(x),
        assigned,
    ],
)
def test_what_pytorchs_samples_lack(function):
    x = torch.randn(2, 3, 7, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    forward = pytorch.from_torch(Calling(function), example=x).forward
    expected = function(x.requires_grad_())
    result, backward = jax.vjp(lambda x: forward({}, x), x.numpy(force=True))
    np.testing.assert_allclose(result, expected.detach(), atol=1e-10)
    if expected.requires_grad:
        expected.backward(slopes := torch.randn_like(expected))
        np.testing.assert_allclose(backward(slopes.numpy())[0], x.grad, atol=1e-9)


@pytest.mark.parametrize(
    "function",
    [
        torch.rand_like,
        torch.randn_like,
        lambda x: torch.normal(x, 2.0),
        lambda x: torch.empty_like(x).uniform_(-2, 3),
        lambda x: torch.empty_like(x).normal_(1, 3),
        lambda x: torch.empty_like(x).exponential_(2),
        lambda x: torch.bernoulli(x * 0.3),
        lambda x: torch.randint(3, 7, x.shape),
        lambda x: torch.randint_like(x, 4),
        lambda x: torch.randperm(len(x))[: len(x) // 2],
        lambda x: torch.multinomial(x[:, None] * torch.tensor([1, 2, 5.0]), 2)[:, 1],
        lambda x: functional.dropout(x, 0.3),
        lambda x: functional.dropout1d(x[None, :, None].expand(1, -1, 2), 0.6).sum(-1),
        lambda x: functional.alpha_dropout(x, 0.3, True),
        lambda x: functional.rrelu(-x, training=True),
        lambda x: functional.gumbel_softmax(x[:, None] * torch.tensor([0, 1.0]))[:, 0],
    ],
)
def test_draws_have_pytorchs_distribution(function):
    torch.manual_seed(0)
    x = torch.ones(5000, dtype=torch.float64)
    forward = pytorch.from_torch(Calling(function), example=x).forward
    ours, other = (forward({}, x, key=jax.random.key(i)).ravel() for i in range(2))
    assert not np.array_equal(ours, other)
    assert stats.ks_2samp(np.round(ours, 6), function(x).ravel().numpy().round(6)).pvalue > 1e-3
