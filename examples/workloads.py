"""The twelve benchmark programs as tensor expressions. `python examples/workloads.py NAME` prints one as TVMScript."""

import sys

from tir import te


def matmul(rows=1024, columns=1024, depth=1024):
    A, B = te.placeholder((rows, depth)), te.placeholder((depth, columns))
    C = te.einsum("ir,rj->ij", A, B)
    return te.function(A, B, C)


def matmul_odd():
    return matmul(509, 771, 1021)


def dense_gelu(rows=128, depth=768, units=3072):
    X, W, Bias = te.placeholder((rows, depth)), te.placeholder((units, depth)), te.placeholder(units)
    dot = te.einsum("ir,jr->ij", X, W)
    biased = te.compute(dot.shape, lambda i, j: dot[i, j] + Bias[j])
    Y = te.compute(dot.shape, lambda i, j: biased[i, j] * 0.5 * (1 + te.erf(biased[i, j] * 0.5**0.5)))
    return te.function(X, W, Bias, Y)


def zero_padded(X):
    height, width, channels = X.shape

    def element(y, x, o):
        return te.where((y >= 1) & (y < height + 1) & (x >= 1) & (x < width + 1), X[y - 1, x - 1, o], 0)

    return te.compute((height + 2, width + 2, channels), element)


def conv_relu(side=56, channels=64):
    X, Bias = te.placeholder((side, side, channels)), te.placeholder(channels)
    W, padded = te.placeholder((3, 3, channels, channels)), zero_padded(X)
    ry, rx, rc = te.reduce_axis(3, "ry"), te.reduce_axis(3, "rx"), te.reduce_axis(channels, "rc")
    conv = te.compute(X.shape, lambda y, x, o: te.sum(padded[y + ry, x + rx, rc] * W[ry, rx, rc, o], [ry, rx, rc]))
    Y = te.compute(X.shape, lambda y, x, o: te.maximum(conv[y, x, o] + Bias[o], 0))
    return te.function(X, W, Bias, Y)


def depthwise(side=112, channels=96):
    X, W, Bias = te.placeholder((side, side, channels)), te.placeholder((3, 3, channels)), te.placeholder(channels)
    padded, ry, rx = zero_padded(X), te.reduce_axis(3, "ry"), te.reduce_axis(3, "rx")
    conv = te.compute(X.shape, lambda y, x, o: te.sum(padded[y + ry, x + rx, o] * W[ry, rx, o], [ry, rx]))
    Y = te.compute(X.shape, lambda y, x, o: te.minimum(te.maximum(conv[y, x, o] + Bias[o], 0), 6))
    return te.function(X, W, Bias, Y)


def softmax(rows=3072, columns=512):
    X, r = te.placeholder((rows, columns)), te.reduce_axis(columns, "r")
    top = te.compute(rows, lambda i: te.max(X[i, r], r))
    weight = te.compute(X.shape, lambda i, j: te.exp(X[i, j] - top[i]))
    total = te.compute(rows, lambda i: te.sum(weight[i, r], r))
    Y = te.compute(X.shape, lambda i, j: weight[i, j] / total[i])
    return te.function(X, Y)


def layernorm(rows=2048, columns=768):
    X, R = te.placeholder((rows, columns)), te.placeholder((rows, columns))
    Gamma, Beta, r = te.placeholder(columns), te.placeholder(columns), te.reduce_axis(columns, "r")
    residual = te.compute(X.shape, lambda i, j: X[i, j] + R[i, j])
    total = te.compute(rows, lambda i: te.sum(residual[i, r], r))
    centred = te.compute(X.shape, lambda i, j: residual[i, j] - total[i] * (1 / columns))
    squares = te.compute(rows, lambda i: te.sum(centred[i, r] ** 2, r))
    scale = te.compute(rows, lambda i: 1 / te.sqrt(squares[i] * (1 / columns) + 1e-5))
    Y = te.compute(X.shape, lambda i, j: centred[i, j] * scale[i] * Gamma[j] + Beta[j])
    return te.function(X, R, Gamma, Beta, Y)


def attention(heads=12, tokens=384, depth=64):
    Q, K, V = (te.placeholder((heads, tokens, depth)) for _ in range(3))
    r = te.reduce_axis(tokens, "r")
    qk = te.einsum("air,ajr->aij", Q, K)
    scaled = te.compute(qk.shape, lambda a, i, j: qk[a, i, j] * depth**-0.5)
    top = te.compute((heads, tokens), lambda a, i: te.max(scaled[a, i, r], r))
    weight = te.compute(qk.shape, lambda a, i, j: te.exp(scaled[a, i, j] - top[a, i]))
    mix = te.einsum("air,arj->aij", weight, V)
    total = te.einsum("air->ai", weight)
    Y = te.compute(Q.shape, lambda a, i, j: mix[a, i, j] / total[a, i])
    return te.function(Q, K, V, Y)


def blur(height=1536, width=2560):
    X = te.placeholder((height + 2, width + 2), "uint16")
    blur_x = te.compute((height + 2, width), lambda y, x: (X[y, x] + X[y, x + 1] + X[y, x + 2]) // 3)
    Y = te.compute((height, width), lambda y, x: (blur_x[y, x] + blur_x[y + 1, x] + blur_x[y + 2, x]) // 3)
    return te.function(X, Y)


def unsharp(height=1536, width=2560):
    taps = list(enumerate(count / 64 for count in (1, 6, 15, 20, 15, 6, 1)))

    def clamped(index, extent):
        return te.maximum(te.minimum(index, extent - 1), 0)

    X = te.placeholder((height, width))
    edge = te.compute((height + 6, width + 6), lambda y, x: X[clamped(y - 3, height), clamped(x - 3, width)])
    blur_y = te.compute((height, width + 6), lambda y, x: sum(edge[y + d, x] * tap for d, tap in taps))
    blur_x = te.compute(X.shape, lambda y, x: sum(blur_y[y, x + d] * tap for d, tap in taps))
    Y = te.compute(X.shape, lambda y, x: te.minimum(te.maximum(X[y, x] * 2 - blur_x[y, x], 0), 1))
    return te.function(X, Y)


def harris(height=1536, width=2560):
    def sobel(at):
        return (at(0, 2) - at(0, 0) + (at(1, 2) - at(1, 0)) * 2 + at(2, 2) - at(2, 0)) * (1 / 12)

    def window(name, a, b):
        g = te.compute(a.shape, lambda y, x: a[y, x] * b[y, x], f"g{name}")
        return te.compute((height, width), lambda y, x: sum(g[y + v, x + u] for v in range(3) for u in range(3)))

    def response(y, x):
        trace = sxx[y, x] + syy[y, x]
        return sxx[y, x] * syy[y, x] - sxy[y, x] ** 2 - 0.04 * trace * trace

    X = te.placeholder((height + 4, width + 4))
    gx = te.compute((height + 2, width + 2), lambda y, x: sobel(lambda v, u: X[y + v, x + u]))
    gy = te.compute(gx.shape, lambda y, x: sobel(lambda u, v: X[y + v, x + u]))
    sxx, syy, sxy = window("xx", gx, gx), window("yy", gy, gy), window("xy", gx, gy)
    Y = te.compute((height, width), response)
    return te.function(X, Y)


def stencil_chain(height=1536, width=2560, steps=8):
    cross = [(0, 1), (1, 0), (1, 1), (1, 2), (2, 1)]

    def smoothed(S, name):
        shape = (S.shape[0] - 2, S.shape[1] - 2)
        return te.compute(shape, lambda y, x: sum(S[y + v, x + u] for v, u in cross) * 0.2, name)

    X = stage = te.placeholder((height + 2 * steps, width + 2 * steps), name="X")
    for step in range(1, steps):
        stage = smoothed(stage, f"step{step}")
    return te.function(X, smoothed(stage, "Y"))


WORKLOADS = {
    make.__name__: make
    for make in (
        *(matmul, matmul_odd, dense_gelu, conv_relu, depthwise, softmax, layernorm, attention),
        *(blur, unsharp, harris, stencil_chain),
    )
}

if __name__ == "__main__":
    print(WORKLOADS[sys.argv[1]]())
