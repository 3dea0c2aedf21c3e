"""The workloads as a user of PyTorch would write them. Each allocates its output, as PyTorch does."""

import os
from functools import partial

import torch
from harness import extras, layers, workloads
from torch.nn import functional

from tir.codegen.cache import Cache


def _convolution(image, weights, bias, groups):
    channels_last = image.permute(2, 0, 1).unsqueeze(0)
    return functional.conv2d(channels_last, weights, bias, padding=1, groups=groups).squeeze(0).permute(1, 2, 0)


_FUNCTIONS = {
    "matmul": torch.matmul,
    "matmul_odd": torch.matmul,
    "dense_gelu": lambda x, w, bias: functional.gelu(functional.linear(x, w, bias)),
    "attention": lambda *qkv: functional.scaled_dot_product_attention(*[t.unsqueeze(0) for t in qkv]).squeeze(0),
    "conv_relu": lambda x, w, bias: _convolution(x, w.permute(3, 2, 0, 1), bias, 1).relu_(),
    "depthwise": lambda x, w, bias: _convolution(x, w.permute(2, 0, 1).unsqueeze(1), bias, len(bias)).clamp_(0, 6),
    "softmax": lambda x: torch.softmax(x, -1),
    "layernorm": lambda x, residual, gain, shift: functional.layer_norm(x + residual, gain.shape, gain, shift),
    "blur": lambda image: workloads.blur(image.int()).to(torch.uint16),  # PyTorch cannot add in uint16.
    "harris": workloads.harris,
    "unsharp": lambda image: workloads.unsharp(image, functional.pad(image.unsqueeze(0), (3,) * 4, "replicate")[0]),
    "stencil_chain": workloads.stencil_chain,
    "batched_matmul": torch.bmm,
    "transposed_matmul": lambda a, b: a.T @ b,
    "matvec": torch.mv,
    "int8_matmul": torch._int_mm,
    "mlp": lambda x, up, down: torch.addmm(x, (x @ up).relu_(), down),
    "strided_conv": lambda x, w: functional.conv2d(x, w, stride=2),
    "max_pool": lambda x: functional.max_pool2d(x, 3, 2),
    "column_norm": lambda x: functional.batch_norm(x, None, None, training=True),
    "gated_rmsnorm": lambda x, gate, gain: functional.rms_norm(x, gain.shape, gain, 1e-5) * functional.silu(gate),
    "transpose": lambda x: x.T.contiguous(),
    "upsample": lambda x: functional.interpolate(x[None, None], scale_factor=2, mode="bilinear")[0, 0, 2:-2, 2:-2],
    "downsample": extras.halved,
    "heat_3d": lambda u: extras.diffused(extras.diffused(u)),
    "gray": lambda image: extras.weighted_channels(image.int()).to(torch.uint8),
    "embedding_bag": lambda table, where: functional.embedding_bag(where, table, mode="sum"),
    "argmax": lambda x: x.argmax(1),
    "distances": torch.cdist,
}


def _conv2d(x, w, size, stride=1, groups=1, **_):
    return functional.conv2d(x, w, None, stride, size // 2, groups=groups)


def _int8_conv(x, w):
    """It has no convolution that gives the integer sums, so this multiplies the unfolded image, made signed."""
    rows = (x ^ 128).view(torch.int8).unfold(0, 3, 1).unfold(1, 3, 1).permute(0, 1, 3, 4, 2).reshape(56 * 56, -1)
    return (torch._int_mm(rows, w.view(-1, 64)) + 128 * w.sum((0, 1, 2), dtype=torch.int32)).view(56, 56, 64)


_LAYERS = {
    "conv2d": _conv2d,
    "conv1d": lambda x, w: functional.conv1d(x, w, padding=2),
    "conv_transpose": lambda x, w: functional.conv_transpose2d(x, w, stride=2, padding=1),
    "product": lambda a, b, transposed=False, **_: a @ (b.T if transposed else b),
    "int8_linear": lambda a, b, **_: torch._int_mm(a, b.T),
    "int8_conv": _int8_conv,
    "batch_norm": lambda x, gain, shift, **_: functional.batch_norm(x, None, None, gain, shift, training=True),
    "log_softmax": lambda x, **_: torch.log_softmax(x, 1),
    "cross_entropy": lambda x, labels: functional.cross_entropy(x, labels, reduction="none"),
    "average_pool": lambda x, size, image: (
        x.mean((2, 3), keepdim=True) if size == image[2] else functional.avg_pool2d(x, size)
    ),
    "resize": lambda x: functional.interpolate(x[None], (300, 400), mode="bilinear")[0],
    "sobel": lambda image: layers.edges(image.short()).to(torch.uint8),
    "to_planes": lambda x, mean, scale: ((x * (1 / 255) - mean) * scale).permute(2, 0, 1).contiguous(),
    "full_sum": lambda x: torch.linalg.vector_norm(x, 1)[None],
    "cumsum": lambda x: x.cumsum(1),
    "rotary": lambda x, cos, sin: x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin,
}
_FUNCTIONS |= {name: partial(_LAYERS[kind], **options) for name, (kind, options) in layers.KINDS.items()}


def prepare(name, arrays, compiled):
    torch.set_grad_enabled(False)
    function, tensors = _FUNCTIONS[name], [torch.from_numpy(array) for array in arrays[:-1]]
    if compiled:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(
            Cache().folder / "benchmark" / f"inductor-{workloads.target().name}"
        )
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    return lambda: function(*tensors).numpy()
