"""Reference implementations of any graph and loss in float64: NumPy with finite differences, and PyTorch."""

import numpy as np

from fastconv import graph as g
from tests.layer_table import LAYER_TABLE, F, LayerCall, torch

DIFFERENCE_STEP = 1e-7


def get_parameters(graph):
    return {key: np.array(parameter.value, np.float64) for key, parameter in graph.parameters.items()}


def evaluate_graph(graph, inputs, parameters, random_keys=None, backend="numpy"):
    """The outputs for preprocessed samples. With `random_keys`, one for each sample, it is a training pass."""
    keys = {parameter: key for key, parameter in reversed(graph.parameters.items())}
    values = dict(zip(graph.inputs, inputs, strict=True))
    for index, node in enumerate(graph.nodes):
        if layer := node.layer:
            layer_parameters = {role: parameters[keys[parameter]] for role, parameter in layer.parameters.items()}
            call = LayerCall(layer, [values[source] for source in node.inputs], layer_parameters, random_keys, index)
            values[node] = getattr(LAYER_TABLE[type(layer)], backend)(call)
    return [values[node] for node in graph.outputs]


def compute_outputs(graph, x):
    """Inference in NumPy."""
    return evaluate_graph(graph, [np.array(x, np.float64)], get_parameters(graph))[0]


def encode_targets(targets, output_count):
    """(samples, outputs), from class indices or dense targets."""
    is_labels = targets.ndim == 1 and output_count > 1
    return np.eye(output_count)[targets] if is_labels else targets.reshape(-1, output_count).astype(np.float64)


def get_alpha_weights(loss, t):
    return 1 if loss.alpha is None else loss.alpha * t + (1 - loss.alpha) * (1 - t)


def compute_losses(loss, output_layer, outputs, targets):
    """The loss of each sample."""
    y = outputs.reshape(len(outputs), -1)
    t = encode_targets(targets, y.shape[1])
    smoothing = loss.label_smoothing
    match loss.name:
        case "cross_entropy":
            logits = -y if isinstance(output_layer, g.RBF) else y
            log_probabilities = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
            return -((t * (1 - smoothing) + smoothing / y.shape[1]) * log_probabilities).sum(1)
        case "binary_cross_entropy":
            return (np.logaddexp(0, y) - y * (t * (1 - smoothing) + smoothing / 2)).mean(1)
        case "mse":
            return np.square(y - t).mean(1)
        case "half_squared":
            return np.square(y - t).sum(1) / 2
        case "rbf_mse":
            return (y * t).sum(1)
        case "rbf_map":
            return (y * t).sum(1) + np.logaddexp(np.logaddexp.reduce(-y, 1), -loss.j)
        case "l1":
            return np.abs(y - t).mean(1)
        case "huber":
            error = np.abs(y - t)
            return np.where(error < loss.delta, error**2 / 2, loss.delta * (error - loss.delta / 2)).mean(1)
        case "nll":
            return -(y * t).sum(1)
        case "focal" if loss.applies_sigmoid:
            p = np.exp(-np.logaddexp(0, -y))
            modulation = (1 - (p * t + (1 - p) * (1 - t))) ** loss.gamma
            return (get_alpha_weights(loss, t) * modulation * (np.logaddexp(0, y) - y * t)).mean(1)
        case "focal":
            logits = -y if isinstance(output_layer, g.RBF) else y
            log_p = logits - np.logaddexp.reduce(logits, 1, keepdims=True)
            return -(t * (1 - np.exp(log_p)) ** loss.gamma * log_p).sum(1)
        case "dice":
            p = np.exp(-np.logaddexp(0, -y))
            return 1 - (2 * (p * t).sum(1) + loss.smooth) / (p.sum(1) + t.sum(1) + loss.smooth)
        case "contrastive":
            distances = np.linalg.norm(y, axis=1)
            return np.where(targets == 1, distances, np.maximum(loss.margin - distances, 0)) ** 2 / 2
    raise NotImplementedError(loss.name)


def assert_matches_finite_differences(gradients, parameters, compute_loss, direction_count=2):
    """Compare each gradient with central differences of `compute_loss(parameters)` along random directions."""
    rng = np.random.default_rng(0)
    # A bias before batch normalisation has no gradient, so its error is judged against the others.
    min_scale = 0.05 * max(np.linalg.norm(gradient) for gradient in gradients.values())
    for key, gradient in gradients.items():
        for direction in rng.normal(size=(direction_count, *gradient.shape)):
            upper, lower = (
                compute_loss(parameters | {key: parameters[key] + step * direction})
                for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP)
            )
            error = np.vdot(gradient, direction) - (upper - lower) / (2 * DIFFERENCE_STEP)
            assert abs(error) <= 1e-4 * max(np.linalg.norm(gradient), min_scale), key


def compute_torch_losses(loss, output_layer, outputs, targets):
    y = outputs.flatten(1)
    t = torch.tensor(encode_targets(targets, y.shape[1]))
    smoothing = loss.label_smoothing
    match loss.name:
        case "cross_entropy":
            logits = -y if isinstance(output_layer, g.RBF) else y
            return F.cross_entropy(logits, t, reduction="none", label_smoothing=smoothing)
        case "binary_cross_entropy":
            return F.binary_cross_entropy_with_logits(y, t * (1 - smoothing) + smoothing / 2, reduction="none").mean(1)
        case "mse":
            return (y - t).square().mean(1)
        case "half_squared":
            return (y - t).square().sum(1) / 2
        case "rbf_mse":
            return (y * t).sum(1)
        case "rbf_map":
            return (y * t).sum(1) + torch.logsumexp(F.pad(-y, (0, 1), value=-loss.j), 1)
        case "l1":
            return F.l1_loss(y, t, reduction="none").mean(1)
        case "huber":
            return F.huber_loss(y, t, reduction="none", delta=loss.delta).mean(1)
        case "nll":
            return -(y * t).sum(1)
        case "focal" if loss.applies_sigmoid:
            cross_entropy = F.binary_cross_entropy_with_logits(y, t, reduction="none")
            modulation = torch.lerp(y.sigmoid(), (-y).sigmoid(), t) ** loss.gamma
            return (get_alpha_weights(loss, t) * modulation * cross_entropy).mean(1)
        case "focal":
            logits = -y if isinstance(output_layer, g.RBF) else y
            return -(t * (1 - logits.softmax(1)) ** loss.gamma * logits.log_softmax(1)).sum(1)
        case "dice":
            return 1 - (2 * (y.sigmoid() * t).sum(1) + loss.smooth) / ((y.sigmoid() + t).sum(1) + loss.smooth)
        case "contrastive":
            signs = torch.tensor(2.0 * targets - 1)
            return F.hinge_embedding_loss(y.norm(dim=1), signs, loss.margin, reduction="none").square() / 2
    raise NotImplementedError(loss.name)


def compute_torch_gradients(graph, loss, x, targets, random_keys):
    """The gradient of the mean loss, by PyTorch's autograd."""
    trainable = graph.get_trainable_parameters()
    parameters = {
        key: torch.tensor(value, requires_grad=key in trainable) for key, value in get_parameters(graph).items()
    }
    (outputs,) = evaluate_graph(graph, [torch.tensor(x).double()], parameters, random_keys, "torch")
    compute_torch_losses(loss, graph.output.layer, outputs, targets).mean().backward()
    return {key: parameters[key].grad.numpy() for key in trainable}
