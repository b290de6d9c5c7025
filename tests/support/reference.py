"""Slow float64 NumPy statements of each operation, sharing no code with the package.

Each returns the output and a function from an upstream gradient to the inputs' gradients.
"""

import math

import numpy as np


def per_axis(value, rank):
    return [value] * rank if np.isscalar(value) else list(value)


def spans(kernel, dilation):
    return [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]


def resolve_padding(padding, sizes, span, stride):
    if not isinstance(padding, str):
        return [tuple(per_axis(p, 2)) for p in per_axis(padding, len(sizes))]
    if padding.lower() == "same":
        totals = [
            max(0, (math.ceil(n / s) - 1) * s + k - n)
            for n, k, s in zip(sizes, span, stride, strict=True)
        ]
        return [(t // 2, t - t // 2) for t in totals]
    return [(k - 1, k - 1) if padding.lower() == "full" else (0, 0) for k in span]


def tap_slices(kernel, outputs, stride, dilation):
    """For each tap, what it reads of a padded (batch, channels, *spatial) array."""
    for tap in np.ndindex(*kernel):
        axes = zip(tap, outputs, stride, dilation, strict=True)
        yield tap, (..., *(slice(t * d, t * d + (o - 1) * s + 1, s) for t, o, s, d in axes))


def unpad(array, pads, sizes):
    return array[(..., *(slice(p[0], p[0] + n) for p, n in zip(pads, sizes, strict=True)))]


def first(x, channels_last):
    return np.moveaxis(x, -1, 1) if channels_last else x


def last(x, channels_last):
    return np.moveaxis(x, 1, -1) if channels_last else x


def conv(
    x, w, bias=None, *, stride=1, padding=0, dilation=1, groups=1, flip=False, channels_last=False
):
    rank = x.ndim - 2
    x, w = first(x, channels_last).astype(float), w.astype(float)
    w = np.moveaxis(w, (-1, -2), (0, 1)) if channels_last else w
    spatial = tuple(range(2, rank + 2))
    w = np.flip(w, spatial) if flip else w
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    span = spans(w.shape[2:], dilation)
    pads = resolve_padding(padding, x.shape[2:], span, stride)
    padded = np.pad(x, [(0, 0), (0, 0), *pads])
    outputs = [(n - k) // s + 1 for n, k, s in zip(padded.shape[2:], span, stride, strict=True)]
    batch, positions = len(x), math.prod(outputs)
    by_group = (groups, len(w) // groups, w.shape[1])
    taps = list(tap_slices(w.shape[2:], outputs, stride, dilation))

    def columns(where):
        return padded[where].reshape(batch, groups, w.shape[1], positions)

    y = sum(w[..., *tap].reshape(by_group) @ columns(where) for tap, where in taps)
    y = y.reshape(batch, len(w), *outputs)
    if bias is not None:
        y = y + bias.reshape(-1, *[1] * rank)

    def pullback(dy):
        dy = first(dy, channels_last).astype(float)
        rows = dy.reshape(batch, *by_group[:2], positions)
        dx, dw = np.zeros_like(padded), np.zeros_like(w)
        for tap, where in taps:
            dx[where] += (w[..., *tap].reshape(by_group).mT @ rows).reshape(dx[where].shape)
            dw[..., *tap] = (rows @ columns(where).mT).sum(0).reshape(w.shape[:2])
        dw = np.flip(dw, spatial) if flip else dw
        dw = np.moveaxis(dw, (0, 1), (-1, -2)) if channels_last else dw
        dx = last(unpad(dx, pads, x.shape[2:]), channels_last)
        return [dx, dw] + ([] if bias is None else [dy.sum((0, *spatial))])

    return last(y, channels_last), pullback


def conv_transpose(
    x,
    w,
    bias=None,
    *,
    stride=1,
    padding=0,
    output_padding=0,
    dilation=1,
    groups=1,
    channels_last=False,
):
    """Scatters each input through the filter onto an uncropped canvas, then crops."""
    rank = x.ndim - 2
    x, w = first(x, channels_last).astype(float), w.astype(float)
    w = np.moveaxis(w, (-1, -2), (0, 1)) if channels_last else w
    stride, dilation = np.array(per_axis(stride, rank)), per_axis(dilation, rank)
    span, given = np.array(spans(w.shape[2:], dilation)), np.array(x.shape[2:])
    pads = resolve_padding(padding, given * stride, span, stride)
    whole = (given - 1) * stride + span
    same = isinstance(padding, str) and padding.lower() == "same"
    sizes = given * stride if same else whole - np.sum(pads, 1) + per_axis(output_padding, rank)
    canvas = np.zeros(
        (len(x), groups * w.shape[1], *np.maximum(whole, np.array(pads)[:, 0] + sizes))
    )
    by_group = (groups, len(w) // groups, w.shape[1])
    rows = x.reshape(len(x), *by_group[:2], given.prod())
    taps = list(tap_slices(w.shape[2:], given, stride, dilation))
    for tap, where in taps:
        canvas[where] += (w[..., *tap].reshape(by_group).mT @ rows).reshape(canvas[where].shape)
    y = unpad(canvas, pads, sizes)
    if bias is not None:
        y = y + bias.reshape(-1, *[1] * rank)

    def pullback(dy):
        dy = first(dy, channels_last).astype(float)
        back, dx, dw = np.zeros_like(canvas), np.zeros_like(rows), np.zeros_like(w)
        unpad(back, pads, sizes)[...] = dy
        for tap, where in taps:
            columns = back[where].reshape(len(x), groups, w.shape[1], given.prod())
            dx += w[..., *tap].reshape(by_group) @ columns
            dw[..., *tap] = (rows @ columns.mT).sum(0).reshape(w.shape[:2])
        dw = np.moveaxis(dw, (0, 1), (-1, -2)) if channels_last else dw
        dbias = [] if bias is None else [dy.sum((0, *range(2, rank + 2)))]
        return [last(dx.reshape(x.shape), channels_last), dw, *dbias]

    return last(y, channels_last), pullback


def pool_windows(sizes, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    """The output's sizes, and per window its flat input offsets and its taps within the padding."""
    rank = len(sizes)
    kernel, dilation = per_axis(kernel_size, rank), per_axis(dilation, rank)
    stride = kernel if stride is None else per_axis(stride, rank)
    span = spans(kernel, dilation)
    pads = resolve_padding(padding, sizes, span, stride)
    axes = []
    for n, k, s, d, (before, after) in zip(sizes, span, stride, dilation, pads, strict=True):
        count = (math.ceil if ceil_mode else math.floor)((n + before + after - k) / s) + 1
        starts = [o * s - before for o in range(count) if o * s - before < n]
        taps = [np.arange(start, start + k, d) for start in starts]
        axes.append([(t[(t >= 0) & (t < n)], (t < n + after).sum()) for t in taps])
    outputs = tuple(map(len, axes))
    windows = []
    for index in np.ndindex(*outputs):
        real, padded = zip(*(axis[o] for axis, o in zip(axes, index, strict=True)), strict=True)
        windows.append((np.ravel_multi_index(np.ix_(*real), sizes).ravel(), math.prod(padded)))
    return outputs, windows


def _planes(x, channels_last):
    x = first(x, channels_last)
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:])), x.shape


def max_pool_indices(x, kernel_size, *, channels_last=False, **options):
    planes, shape = _planes(x, channels_last)
    outputs, windows = pool_windows(shape[2:], kernel_size, **options)
    # NumPy's argmax takes the first maximum, and the first NaN.
    indices = np.stack([taps[planes[..., taps].argmax(-1)] for taps, _ in windows], -1)
    return last(indices.reshape(*shape[:2], *outputs), channels_last)


def max_pool(x, kernel_size, *, channels_last=False, **options):
    planes, shape = _planes(x, channels_last)
    found = max_pool_indices(x, kernel_size, channels_last=channels_last, **options)
    indices, y_shape = _planes(found, channels_last)

    def pullback(dy):
        dx = np.zeros(planes.shape)
        n, c, _ = np.indices(indices.shape)
        np.add.at(dx, (n, c, indices), _planes(dy, channels_last)[0])
        return [last(dx.reshape(shape), channels_last)]

    return last(np.take_along_axis(planes, indices, -1).reshape(y_shape), channels_last), pullback


def avg_pool(x, kernel_size, *, count_include_pad=True, channels_last=False, **options):
    planes, shape = _planes(x.astype(float), channels_last)
    outputs, windows = pool_windows(shape[2:], kernel_size, **options)
    windows = [(taps, padded if count_include_pad else len(taps)) for taps, padded in windows]
    y = np.stack([planes[..., taps].sum(-1) / divisor for taps, divisor in windows], -1)

    def pullback(dy):
        dx, dy = np.zeros(planes.shape), _planes(dy.astype(float), channels_last)[0]
        for o, (taps, divisor) in enumerate(windows):
            dx[..., taps] += dy[..., o, None] / divisor
        return [last(dx.reshape(shape), channels_last)]

    return last(y.reshape(*shape[:2], *outputs), channels_last), pullback


def lrn(x, size=5, *, alpha=1e-4, beta=0.75, k=1.0, channels_last=False):
    x = first(x, channels_last).astype(float)
    windows = [slice(max(c - (size - 1) // 2, 0), c + size // 2 + 1) for c in range(x.shape[1])]
    base = np.zeros_like(x)
    for c, window in enumerate(windows):
        base[:, c] = k + alpha / size * (x[:, window] ** 2).sum(1)

    def pullback(dy):
        dy = first(dy, channels_last)
        dx, d_base = dy * base**-beta, -beta * dy * x * base ** (-beta - 1)
        for c, window in enumerate(windows):
            dx[:, window] += d_base[:, c, None] * 2 * alpha / size * x[:, window]
        return [last(dx, channels_last)]

    return last(x * base**-beta, channels_last), pullback


def _dense_crop(x, location, scale, patch_shape, window, sigmas, transposed_to=None):
    """With `sigmas`, the weights within that distance are normalised."""
    sizes = x.shape[2:] if transposed_to is None else transposed_to
    for d, (size, patch) in enumerate(zip(sizes, patch_shape, strict=True)):
        zoom, pixels = scale[:, d, None, None], np.arange(size)
        offsets = (np.arange(patch)[:, None] - (patch - 1) / 2) / zoom
        # In this order: a centre far into a signal would lose digits that the kernels keep.
        apart = (pixels - location[:, d, None, None]) - offsets
        sigma = 0.5 / np.where(zoom.real <= 1, zoom, 1)
        w = np.exp(-0.5 * (apart / sigma) ** 2) / (math.sqrt(2 * math.pi) * sigma)
        if window is not None:
            w = w * (
                (window[0][:, d, None, None] <= pixels) & (pixels < window[1][:, d, None, None])
            )
        if sigmas:
            w = w * (np.abs((apart / sigma).real) <= sigmas)
            w = w / np.where(w.real.any(2), w.sum(2), 1)[..., None]
        w = w if transposed_to is None else w.mT
        x = np.moveaxis(np.einsum("nji,n...i->n...j", w, np.moveaxis(x, 2 + d, -1)), -1, 2 + d)
    return x


def attention_crop(
    x, location, scale, patch_shape, *, window=None, normalize=False, channels_last=False
):
    """The dense formula. Its derivatives in the geometry are by complex steps, so exact."""
    sigmas = normalize and {4: 6.5, 8: 9.5}[x.itemsize]
    rank, (batch, *glimpses, _) = x.ndim - 2, location.shape
    patch_shape = per_axis(patch_shape, rank)
    # Each glimpse gets a copy of its image.
    x = first(x, channels_last).astype(float).repeat(math.prod(glimpses), axis=0)
    location, scale = (v.astype(float).reshape(-1, rank) for v in (location, scale))
    window = None if window is None else [v.reshape(-1, rank) for v in window]
    options = patch_shape, window, sigmas

    def pullback(dy):
        dy = first(dy.reshape(len(x), *dy.shape[-1 - rank :]), channels_last)
        dx = _dense_crop(dy, location, scale, *options, x.shape[2:])
        dx = dx.reshape(batch, math.prod(glimpses), *x.shape[1:]).sum(1)
        gradients = [last(dx, channels_last)]
        for by_location in (True, False):
            columns = []
            for step in np.eye(rank) * 1e-100j:
                moved = (location + step, scale) if by_location else (location, scale + step)
                change = _dense_crop(x, *moved, *options).imag * 1e100
                columns.append((change * dy).sum(tuple(range(1, x.ndim))))
            gradients.append(np.stack(columns, 1).reshape(batch, *glimpses, rank))
        return gradients

    y = last(_dense_crop(x, location, scale, *options), channels_last)
    return y.reshape(batch, *glimpses, *y.shape[1:]), pullback


def attention_paste(patch, location, scale, image_shape, *, channels_last=False, **options):
    """The cropper's pullback, whose own is the cropper."""
    rank = location.shape[-1]
    if channels_last:
        shape, sizes = (len(patch), *image_shape, patch.shape[-1]), patch.shape[-1 - rank : -1]
    else:
        shape, sizes = (len(patch), patch.shape[-1 - rank], *image_shape), patch.shape[-rank:]

    def crop(x):
        return attention_crop(x, location, scale, sizes, channels_last=channels_last, **options)

    def pullback(upstream):
        y, back = crop(upstream)
        return [y, *back(patch)[1:]]

    return crop(np.zeros(shape, patch.dtype))[1](patch)[0], pullback
