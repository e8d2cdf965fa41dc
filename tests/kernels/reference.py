"""NumPy reference implementations in float64, for (N, C, H, W). Padding is ((top, bottom), (left, right))."""

import numpy as np

NO_PADDING = (0, 0), (0, 0)


def make_tap_views(x, kernel_size, stride, padding, dilation=(1, 1), pad_value=0.0):
    """The padded input, and for each tap the view of it that the tap reads."""
    padded = np.pad(np.asarray(x, np.float64), ((0, 0), (0, 0), *padding), constant_values=pad_value)
    height, width = ((padded.shape[2 + i] - (kernel_size[i] - 1) * dilation[i] - 1) // stride[i] + 1 for i in range(2))
    views = {
        (i, j): padded[:, :, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][:, :, :height, :width]
        for i, j in np.ndindex(*kernel_size)
    }
    return padded, views


def crop_padding(x, padding):
    (top, bottom), (left, right) = padding
    return x[:, :, top : x.shape[2] - bottom, left : x.shape[3] - right]


def compute_convolution(x, w, make_dy, stride, padding, dilation, groups, connections=None):
    """(y, dx, dw, dy), where dy is `make_dy(y.shape)`."""
    _, x_views = make_tap_views(x, w.shape[2:], stride, padding, dilation)
    dx, dx_views = make_tap_views(np.zeros(x.shape), w.shape[2:], stride, padding, dilation)
    y = np.zeros((len(x), len(w), *x_views[0, 0].shape[2:]))
    dw = np.zeros(w.shape)
    dy = make_dy(y.shape)
    for out_channel in range(len(w)):
        connected = np.arange(w.shape[1]) if connections is None else np.flatnonzero(connections[out_channel])
        in_channels = out_channel // (len(w) // groups) * w.shape[1] + connected
        channel_dy = dy[:, out_channel, None]
        for (i, j), x_view in x_views.items():
            weights = w[out_channel, connected, i, j].astype(np.float64)[:, None, None]
            y[:, out_channel] += (x_view[:, in_channels] * weights).sum(axis=1)
            dx_views[i, j][:, in_channels] += channel_dy * weights
            dw[out_channel, connected, i, j] = (x_view[:, in_channels] * channel_dy).sum(axis=(0, 2, 3))
    return y, crop_padding(dx, padding), dw, dy


def compute_pooling(x, make_dy, kernel_size, stride, padding, is_max):
    """(y, dx, dy), where dy is `make_dy(y.shape)`."""
    _, x_views = make_tap_views(x, kernel_size, stride, padding, pad_value=-np.inf if is_max else 0.0)
    taps = np.stack(list(x_views.values()))
    dx, dx_views = make_tap_views(np.zeros(x.shape), kernel_size, stride, padding)
    dy = make_dy(taps.shape[1:])
    for tap, dx_view in enumerate(dx_views.values()):
        dx_view += np.where(taps.argmax(axis=0) == tap, dy, 0) if is_max else dy / len(taps)
    return taps.max(axis=0) if is_max else taps.mean(axis=0), crop_padding(dx, padding), dy


def compute_locally_connected(x, w, dy, stride, padding, dilation):
    """(y, dx, dw)."""
    _, x_views = make_tap_views(x, w.shape[4:], stride, padding, dilation)
    dx, dx_views = make_tap_views(np.zeros(x.shape), w.shape[4:], stride, padding, dilation)
    y = np.zeros(dy.shape)
    dw = np.zeros(w.shape)
    for (i, j), x_view in x_views.items():
        y += np.einsum("nchw,fhwc->nfhw", x_view, w[..., i, j])
        dx_views[i, j] += np.einsum("nfhw,fhwc->nchw", dy.astype(np.float64), w[..., i, j])
        dw[..., i, j] = np.einsum("nchw,nfhw->fhwc", x_view, dy)
    return y, crop_padding(dx, padding), dw


def compute_softmax(x, axis=-1):
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def assert_close(actual, expected, dtype, tolerance_factor=1):
    """NaN at the same indices, and elsewhere an error within 64 * tolerance_factor * eps of the largest magnitude."""
    assert actual.dtype == dtype and actual.shape == expected.shape
    max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    tolerance = tolerance_factor * 64 * np.finfo(dtype).eps * max_magnitude
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
