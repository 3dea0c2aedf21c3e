"""The workloads as a user of PyTorch would write them. Each allocates its output, as PyTorch does."""

import os

import torch
from torch.nn import functional

from harness import workloads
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
}


def prepare(name, arrays, compiled):
    torch.set_grad_enabled(False)
    function, tensors = _FUNCTIONS[name], [torch.from_numpy(array) for array in arrays[:-1]]
    if compiled:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Cache().folder / "benchmark" / "inductor")
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    return lambda: function(*tensors).numpy()
