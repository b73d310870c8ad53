"""The definitions as plain loops in float64, sharing no code with what they check."""

import itertools
import math

import numpy as np
import torch


def uniform(*shape):
    return torch.rand(shape) * 2 - 1


def assert_close(actual, expected, atol=1e-6, rtol=0.0):
    expected = torch.as_tensor(expected, dtype=torch.float64).detach().cpu()
    torch.testing.assert_close(actual.detach().cpu().double(), expected, atol=atol, rtol=rtol, equal_nan=True)


def assert_equal(actual, expected):
    assert_close(actual, expected, atol=0.0)


def real_cells(i, j, size, kernel, stride, padding):
    """(argmax code, row, column) for window (i, j), in row-major order."""
    for row, column in itertools.product(range(kernel[0]), range(kernel[1])):
        h, w = i * stride[0] - padding[0] + row, j * stride[1] - padding[1] + column
        if 0 <= h < size[0] and 0 <= w < size[1]:
            yield row * kernel[1] + column, h, w


def max_pool(x, pooled_size, *window, tolerance=0.0):
    x = x.double().numpy()
    y = np.zeros((*x.shape[:2], *pooled_size))
    argmax = np.zeros(y.shape)
    for n, c, i, j in np.ndindex(y.shape):
        cells = [(code, x[n, c, h, w]) for code, h, w in real_cells(i, j, x.shape[2:], *window)]
        values = [value for _, value in cells]
        y[n, c, i, j] = best = math.nan if any(map(math.isnan, values)) else max(values)
        argmax[n, c, i, j] = next(code for code, v in cells if v >= best - tolerance or math.isnan(v))
    return y, argmax


def named_cells(argmax, size, *window):
    """(window index, cell index) wherever a byte names a real cell."""
    for n, c, i, j in np.ndindex(argmax.shape):
        for code, h, w in real_cells(i, j, size, *window):
            if code == argmax[n, c, i, j]:
                yield (n, c, i, j), (n, c, h, w)


def unpool(y, argmax, size, *window):
    y, x = y.double().numpy(), np.zeros((*y.shape[:2], *size))
    for source, cell in named_cells(argmax, size, *window):
        x[cell] += y[source]
    return x


def gather(x, argmax, *window):
    x, y = x.double().numpy(), np.zeros(argmax.shape)
    for source, cell in named_cells(argmax, x.shape[2:], *window):
        y[source] = x[cell]
    return y


def lrn(x, size, alpha, beta, k):
    """Differentiable, so autograd supplies the expected gradient."""
    channels = []
    for c in range(x.shape[1]):
        window = x[:, max(0, c - size // 2) : c + (size - 1) // 2 + 1]
        channels.append(x[:, c] * (k + alpha / size * (window**2).sum(1)) ** -beta)
    return torch.stack(channels, 1)


def focal(logits, target, alpha=1.0, gamma=0.0, weight=None, ignore_index=255):
    """The per-pixel losses and the gradient of their sum."""
    z, target = logits.double().numpy(), target.numpy()
    losses, gradient = np.zeros(target.shape), np.zeros(z.shape)
    for n, i, j in np.ndindex(target.shape):
        if (y := target[n, i, j]) == ignore_index:
            continue
        p = np.exp(z[n, :, i, j]) / np.exp(z[n, :, i, j]).sum()
        scale, log_p = alpha * (1 if weight is None else float(weight[y])), math.log(p[y])
        losses[n, i, j] = -scale * (1 - p[y]) ** gamma * log_p
        slope = (1 - p[y]) ** gamma - (gamma and gamma * p[y] * (1 - p[y]) ** (gamma - 1) * log_p)
        gradient[n, :, i, j] = scale * slope * (p - (np.arange(len(p)) == y))
    return losses, gradient
