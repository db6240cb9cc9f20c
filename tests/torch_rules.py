"""PyTorch's float16 CPU arithmetic, step by step in NumPy. Arrays are channels-first.

It is written as PyTorch works, one chunk after another, and shares nothing with the kernels.
"""

import math

import numpy as np

F = np.float32
LANES = {"torch-x86_64": 8, "torch-arm64": 4}


def fma(a, b, c):
    """Rounded once: the float64 sum is rounded to odd, so that the second rounding is right."""
    product, c = np.float64(a) * np.float64(b), np.float64(c)
    total = np.asarray(product + c)
    part = total - product
    lost = (product - (total - part)) + (c - part)
    is_even = total.view(np.int64) % 2 == 0
    return F(np.where(is_even & (lost != 0), np.nextafter(total, np.copysign(np.inf, lost)), total))


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    rank = x.ndim - 2
    x = np.pad(F(x), [(0, 0), (0, 0), *[(padding, padding)] * rank])
    spans = [n - (k - 1) * dilation for n, k in zip(x.shape[2:], weight.shape[2:], strict=True)]
    first_channels = np.repeat(np.arange(groups) * weight.shape[1], len(weight) // groups)
    sums, whole_fours = [F(0)] * 4, weight[0].size // 4 * 4
    for k, (channel, *tap) in enumerate(np.ndindex(weight.shape[1:])):
        window = [
            slice(t * dilation, t * dilation + n, stride) for t, n in zip(tap, spans, strict=True)
        ]
        factor = F(weight[:, channel, *tap]).reshape(-1, *[1] * rank)
        part = k % 4 if k < whole_fours else 0
        sums[part] = sums[part] + x[:, :, *window][:, first_channels + channel] * factor
    total = ((sums[0] + sums[1]) + sums[2]) + sums[3]
    return np.float16(total if bias is None else total + F(bias).reshape(-1, *[1] * rank))


def _merged(a, b):
    (na, mean_a, m2_a), (nb, mean_b, m2_b) = a, b
    d = mean_b - mean_a
    c = (F(nb) / F(na + nb) if na + nb else F(0)) * d
    return na + nb, mean_a + c, fma(d * F(na), c, m2_a + m2_b)


def _lane_moments(vectors, lanes):
    """`vectors` is [group, vector, 2 * lanes]."""
    chunks = -(-vectors.shape[1] // 16)
    empty = (0, *np.zeros((2, len(vectors), lanes), F))
    levels = [empty] * max(1, math.ceil(math.log2(max(chunks, 1))))
    for number in range(1, chunks + 1):
        chunk = vectors[:, 16 * (number - 1) : 16 * number]
        mean = m2 = np.zeros_like(chunk[:, 0])
        for j in range(chunk.shape[1]):
            d = chunk[:, j] - mean
            mean = fma(d, F(1) / F(j + 1), mean)
            m2 = fma(d, chunk[:, j] - mean, m2)
        for half in (slice(lanes), slice(lanes, None)):
            levels[0] = _merged(levels[0], (chunk.shape[1], mean[:, half], m2[:, half]))
        level = 1
        while level < len(levels) and number % 2**level == 0:
            levels[level - 1 : level + 1] = empty, _merged(levels[level], levels[level - 1])
            level += 1
    for level in levels[1:]:
        levels[0] = _merged(levels[0], level)
    return levels[0]


def moments(groups, lanes):
    """The mean and variance of each row."""
    size = groups.shape[1]
    n = size // (2 * lanes)
    vectors = groups[:, : 2 * lanes * n].reshape(len(groups), n, 2 * lanes)
    _, lane_means, lane_m2s = _lane_moments(vectors, lanes)
    count, mean, m2 = 0, F(0), F(0)
    for x in groups[:, 2 * lanes * n :].T:
        count, d = count + 1, x - mean
        mean = mean + d / F(count)
        m2 = fma(d, x - mean, m2)
    for lane_mean, lane_m2 in zip(lane_means.T, lane_m2s.T, strict=True):
        r, d = F(2 * n) / F(count + 2 * n), lane_mean - mean
        mean, m2 = fma(r, d, mean), m2 + fma(d * d * r, F(count), lane_m2)
        count += 2 * n
    return mean, np.maximum(m2 / F(size), 0)


def group_norm(x, groups, weight, bias, eps, numerics):
    batch, channels = x.shape[:2]
    mean, variance = moments(F(x).reshape(batch * groups, -1), LANES[numerics])
    mean, rstd = (
        np.repeat(statistic, channels // groups).reshape(batch, channels, 1)
        for statistic in (mean, F(1 / np.sqrt(np.float64(variance) + eps)))
    )
    scale = rstd * F(weight)[:, None]
    offset, values = fma(-scale, mean, F(bias)[:, None]), F(x).reshape(batch, channels, -1)
    y = fma(scale, values, offset) if numerics == "torch-x86_64" else scale * values + offset
    return np.float16(y).reshape(x.shape)


def silu(x):
    with np.errstate(all="ignore"):
        return np.float16(F(x) / (1 + F(np.exp(-np.float64(x)))))
