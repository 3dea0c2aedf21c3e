"""Layers of networks and steps of image pipelines, most at more than one size, with their answers in numpy."""

from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tir
from tir import te

PROGRAMS, ANSWERS, KINDS = {}, {}, {}


def cases(answer, **options):
    """Each keyword names a workload, and gives the options that its program and its answer take."""

    def register(make):
        for name, given in options.items():
            PROGRAMS[name], ANSWERS[name] = partial(make, **given), partial(answer, **given)
            KINDS[name] = make.__name__, given

    return register


def _padded(X, margins):
    def element(*at):
        tests = [(m <= i) & (i < extent + m) for i, m, extent in zip(at, margins, X.shape) if m]
        inside = tests[0] if len(tests) == 1 else tests[0] & tests[1]
        return te.where(inside, X[tuple(i - m for i, m in zip(at, margins))], 0)

    return te.compute([extent + 2 * m for extent, m in zip(X.shape, margins)], element, "padded") if any(margins) else X


def _convolved(x, w, stride=1, groups=1, **_):
    margin = w.shape[-1] // 2
    windows = sliding_window_view(np.pad(x, [(0, 0)] * 2 + [(margin, margin)] * 2), w.shape[2:], (2, 3))
    parts = zip(np.split(windows[:, :, ::stride, ::stride], groups, 1), np.split(w, groups))
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", *part, optimize=True) for part in parts], 1)


@cases(
    _convolved,
    conv_56={"image": (1, 64, 56, 56), "filters": 64, "size": 3},
    conv_14={"image": (1, 256, 14, 14), "filters": 256, "size": 3},
    conv_7={"image": (8, 256, 7, 7), "filters": 256, "size": 3},
    conv_stem={"image": (1, 3, 224, 224), "filters": 64, "size": 7, "stride": 2},
    pointwise_conv={"image": (2, 256, 28, 28), "filters": 128, "size": 1},
    grouped_conv={"image": (2, 256, 28, 28), "filters": 256, "size": 3, "groups": 32},
    planar_depthwise={"image": (4, 192, 28, 28), "filters": 192, "size": 3, "groups": 192},
)
def conv2d(image, filters, size, stride=1, groups=1):
    depth, side = image[1] // groups, -(-image[2] // stride)
    X, W = te.placeholder(image), te.placeholder((filters, depth, size, size))
    P = _padded(X, (0, 0, size // 2, size // 2))
    c, v, u = te.reduce_axis(depth, "c"), te.reduce_axis(size, "v"), te.reduce_axis(size, "u")

    def element(n, o, y, x):
        channel = o // (filters // groups) * depth + c if groups > 1 else c
        return te.sum(P[n, channel, stride * y + v, stride * x + u] * W[o, c, v, u], [c, v, u])

    Y = te.compute((image[0], filters, side, side), element)
    return te.function(X, W, Y)


def _convolved_1d(x, w):
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (2, 2)]), 5, 2)
    return np.einsum("ncxi,oci->nox", windows, w, optimize=True)


@cases(_convolved_1d, conv1d={})
def conv1d():
    X, W = te.placeholder((2, 80, 1500)), te.placeholder((96, 80, 5))
    P, c, u = _padded(X, (0, 0, 2)), te.reduce_axis(80, "c"), te.reduce_axis(5, "u")
    Y = te.compute((2, 96, 1500), lambda n, o, x: te.sum(P[n, c, x + u] * W[o, c, u], [c, u]))
    return te.function(X, W, Y)


def _spread(x, w):
    result = np.zeros((len(x), w.shape[1], 66, 66))
    for v, u in np.ndindex(4, 4):
        result[:, :, v : v + 64 : 2, u : u + 64 : 2] += np.einsum("ncyx,co->noyx", x, w[:, :, v, u], optimize=True)
    return result[:, :, 1:-1, 1:-1]


@cases(_spread, conv_transpose={})
def conv_transpose():
    X, W = te.placeholder((1, 64, 32, 32)), te.placeholder((64, 48, 4, 4))
    P, c, v, u = _padded(X, (0, 0, 1, 1)), te.reduce_axis(64, "c"), te.reduce_axis(2, "v"), te.reduce_axis(2, "u")

    def element(n, o, y, x):
        weight = W[c, o, (y + 1) % 2 + 2 * v, (x + 1) % 2 + 2 * u]
        return te.sum(P[n, c, (y + 3) // 2 - v, (x + 3) // 2 - u] * weight, [c, v, u])

    Y = te.compute((1, 48, 64, 64), element)
    return te.function(X, W, Y)


@cases(
    lambda a, b, transposed=False, **_: a @ (b.T if transposed else b),
    tall_matmul={"left": (20000, 64), "right": (64, 10)},
    few_rows={"left": (4, 1024), "right": (2048, 1024), "transposed": True},
    small_matmul={"left": (64, 64), "right": (64, 64)},
    tiny_matmuls={"left": (4096, 6, 6), "right": (4096, 6, 6)},
    double_matmul={"left": (500, 500), "right": (500, 500), "dtype": "float64"},
)
def product(left, right, transposed=False, dtype="float32"):
    A, B = te.placeholder(left, dtype), te.placeholder(right, dtype)
    C = te.einsum("bir,brj->bij" if len(left) == 3 else "ir,jr->ij" if transposed else "ir,rj->ij", A, B)
    return te.function(A, B, C)


@cases(lambda a, b, **_: a @ b.T, int8_linear={"rows": 250}, int8_few_rows={"rows": 2})
def int8_linear(rows):
    A, B, r = te.placeholder((rows, 768), "int8"), te.placeholder((1000, 768), "int8"), te.reduce_axis(768, "r")
    C = te.compute((rows, 1000), lambda i, j: te.sum(A[i, r].astype("int32") * B[j, r].astype("int32"), r))
    return te.function(A, B, C)


@cases(lambda x, w: np.einsum("yxcij,ijco->yxo", sliding_window_view(x, (3, 3), (0, 1)), w), int8_conv={})
def int8_conv():
    X, W = te.placeholder((58, 58, 64), "uint8"), te.placeholder((3, 3, 64, 64), "int8")
    v, u, c = te.reduce_axis(3, "v"), te.reduce_axis(3, "u"), te.reduce_axis(64, "c")

    def element(y, x, o):
        return te.sum(X[y + v, x + u, c].astype("int32") * W[v, u, c, o].astype("int32"), [v, u, c])

    Y = te.compute((56, 56, 64), element)
    return te.function(X, W, Y)


def _batch_normalised(x, gain, shift, **_):
    centred = x - x.mean((0, 2, 3), keepdims=True)
    return centred / np.sqrt(x.var((0, 2, 3), keepdims=True) + 1e-5) * gain[:, None, None] + shift[:, None, None]


@cases(_batch_normalised, batch_norm={"image": (8, 64, 56, 56)}, batch_norm_7={"image": (16, 256, 7, 7)})
def batch_norm(image):
    batch, channels, rows, columns = image
    X, Gain, Shift = te.placeholder(image), te.placeholder(channels), te.placeholder(channels)
    m, v, u = te.reduce_axis(batch, "m"), te.reduce_axis(rows, "v"), te.reduce_axis(columns, "u")
    share = 1 / (batch * rows * columns)
    total = te.compute(channels, lambda c: te.sum(X[m, c, v, u], [m, v, u]))
    centred = te.compute(image, lambda n, c, y, x: X[n, c, y, x] - total[c] * share)
    squares = te.compute(channels, lambda c: te.sum(centred[m, c, v, u] ** 2, [m, v, u]))
    scale = te.compute(channels, lambda c: Gain[c] / te.sqrt(squares[c] * share + 1e-5))
    Y = te.compute(image, lambda n, c, y, x: centred[n, c, y, x] * scale[c] + Shift[c])
    return te.function(X, Gain, Shift, Y)


def _log_sum_exp(X):
    rows, r = X.shape[0], te.reduce_axis(X.shape[1], "r")
    top = te.compute(rows, lambda i: te.max(X[i, r], r), "top")
    total = te.compute(rows, lambda i: te.sum(te.exp(X[i, r] - top[i]), r), "total")
    return te.compute(rows, lambda i: te.log(total[i]) + top[i], "level")


def _log_shares(x, **_):
    return x - np.log(np.exp(x).sum(1, keepdims=True))


@cases(_log_shares, log_softmax={"shape": (20000, 10)}, double_softmax={"shape": (500, 1000), "dtype": "float64"})
def log_softmax(shape, dtype="float32"):
    X = te.placeholder(shape, dtype)
    level = _log_sum_exp(X)
    Y = te.compute(X.shape, lambda i, j: X[i, j] - level[i])
    return te.function(X, Y)


@cases(lambda x, labels: -_log_shares(x)[np.arange(len(x)), labels.astype(int)], cross_entropy={})
def cross_entropy():
    X, Labels = te.placeholder((256, 5000)), te.placeholder(256, "int64")
    level = _log_sum_exp(X)
    Y = te.compute(256, lambda i: level[i] - X[i, Labels[i]])
    return te.function(X, Labels, Y)


@cases(
    lambda x, size, **_: sliding_window_view(x, (size, size), (2, 3))[:, :, ::size, ::size].mean((-1, -2)),
    average_pool={"image": (4, 128, 56, 56), "size": 2},
    global_pool={"image": (16, 1024, 7, 7), "size": 7},
)
def average_pool(image, size):
    X, v, u = te.placeholder(image), te.reduce_axis(size, "v"), te.reduce_axis(size, "u")
    shape = (*image[:2], image[2] // size, image[3] // size)
    total = te.compute(shape, lambda n, c, y, x: te.sum(X[n, c, size * y + v, size * x + u], [v, u]))
    Y = te.compute(shape, lambda n, c, y, x: total[n, c, y, x] * (1 / size**2))
    return te.function(X, Y)


def _resampled(x):
    for axis, count in ((1, 300), (2, 400)):
        at = (np.arange(count) + 0.5) * (x.shape[axis] / count) - 0.5
        first, part = at.astype(int), (at % 1).reshape(-1, *[1] * (2 - axis))
        x = x.take(first, axis) * (1 - part) + x.take(first + 1, axis) * part
    return x


@cases(_resampled, resize={})
def resize():
    X = te.placeholder((3, 480, 640))

    def source(index, last):
        at = (index.astype("float32") + 0.5) * 1.6 - 0.5
        return te.maximum(te.minimum(te.floor(at).astype("int32"), last - 1), 0), at - te.floor(at)

    def element(c, y, x):
        (top, down), (left, right) = source(y, 479), source(x, 639)
        upper, lower = (X[c, row, left] * (1 - right) + X[c, row, left + 1] * right for row in (top, top + 1))
        return upper * (1 - down) + lower * down

    Y = te.compute((3, 300, 400), element)
    return te.function(X, Y)


def edges(image):
    """It may be numpy's or PyTorch's."""
    across, down = image[:, 2:] - image[:, :-2], image[2:] - image[:-2]
    dx, dy = across[:-2] + 2 * across[1:-1] + across[2:], down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    return (abs(dx) + abs(dy)).clip(0, 255)


@cases(edges, sobel={})
def sobel():
    X = te.placeholder((1082, 1922), "uint8")
    wide = te.compute(X.shape, lambda y, x: X[y, x].astype("int16"))
    across = te.compute((1082, 1920), lambda y, x: wide[y, x + 2] - wide[y, x])
    down = te.compute((1080, 1922), lambda y, x: wide[y + 2, x] - wide[y, x])
    dx = te.compute((1080, 1920), lambda y, x: across[y, x] + 2 * across[y + 1, x] + across[y + 2, x])
    dy = te.compute((1080, 1920), lambda y, x: down[y, x] + 2 * down[y, x + 1] + down[y, x + 2])
    Y = te.compute(dx.shape, lambda y, x: te.minimum(te.abs(dx[y, x]) + te.abs(dy[y, x]), 255).astype("uint8"))
    return te.function(X, Y)


@cases(lambda x, mean, scale: ((x / 255 - mean) * scale).transpose(2, 0, 1), to_planes={})
def to_planes():
    X, Mean, Scale = te.placeholder((720, 1280, 3), "uint8"), te.placeholder(3), te.placeholder(3)
    Y = te.compute((3, 720, 1280), lambda c, y, x: (X[y, x, c].astype("float32") * (1 / 255) - Mean[c]) * Scale[c])
    return te.function(X, Mean, Scale, Y)


@cases(lambda x: np.abs(x).sum()[None], full_sum={})
def full_sum():
    X, v, u = te.placeholder((1500, 1001)), te.reduce_axis(1500, "v"), te.reduce_axis(1001, "u")
    Y = te.compute(1, lambda i: te.sum(te.abs(X[v, u]), [v, u]))
    return te.function(X, Y)


@cases(lambda x: x.cumsum(1), cumsum={})
def cumsum():
    return tir.parse("""
@T.prim_func
def main(X: T.Buffer((500, 2000), "float32"), Y: T.Buffer((500, 2000), "float32")):
    for i, j in T.grid(500, 2000):
        with T.block("Y"):
            v_i, v_j = T.axis.remap("SS", [i, j])
            Y[v_i, v_j] = T.if_then_else(0 < v_j, Y[v_i, v_j - 1], T.float32(0)) + X[v_i, v_j]
""")


@cases(lambda x, cos, sin: x * cos + np.concatenate([-x[..., 64:], x[..., :64]], -1) * sin, rotary={})
def rotary():
    X, Cos, Sin = te.placeholder((16, 512, 128)), te.placeholder((512, 128)), te.placeholder((512, 128))
    turned = te.compute(X.shape, lambda h, t, d: te.where(d < 64, -X[h, t, d + 64], X[h, t, d - 64]))
    Y = te.compute(X.shape, lambda h, t, d: X[h, t, d] * Cos[t, d] + turned[h, t, d] * Sin[t, d])
    return te.function(X, Cos, Sin, Y)
