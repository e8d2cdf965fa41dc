"""The end of the forward pass: each sample's loss, and the derivative that starts the backward pass."""

from collections.abc import Iterator

import numpy as np

from fastconv.compiler.context import LoweringContext
from fastconv.compiler.ir import Operation, Strategy, Value
from fastconv.compiler.lowering.custom import compile_custom_loss
from fastconv.compiler.lowering.indexing import flatten_value
from fastconv.compiler.lowering.rowwise import get_row_layout
from fastconv.compiler.program import Buffer, MemorySpace, Ref
from fastconv.compiler.request import ExecutionMode, LossConfig
from fastconv.compiler.tensor import Layout
from fastconv.graph import Loss, Node
from fastconv.microkernels import losses, vector_losses
from fastconv.microkernels.definition import Microkernel


class ComputeLoss(Operation):
    """Stores (loss, is_correct) for each slot. Its own buffer holds the weighted derivative of the loss."""

    src_layout = Layout.NHWC
    kind: int | None = None

    def __init__(self, node: Node, src: Value, strategy: Strategy, config: LossConfig, port: int) -> None:
        flat = flatten_value(node, src, strategy)
        super().__init__(node, [flat], strategy, flat.dims)
        self.config = config
        self.port = port
        self.reads_distances = config.output_layer is not None and config.output_layer.outputs_distances
        self.sign = -1.0 if self.reads_distances else 1.0
        self.options: tuple[float, ...] = (0.0,)  # the kernel's arguments after its buffers
        if isinstance(config.loss, Loss):
            self.kernel, self.options = self._select_kernel(config.loss)
        else:
            self.kernel = compile_custom_loss(type(config.loss).function, node.shape)

    def _select_kernel(self, loss: Loss) -> tuple[Microkernel, tuple[float, ...]]:
        """The kernel and its options. For a kernel of `make_loss`, it also sets `kind`, which selects the curvature."""
        match loss.name:
            case "l1":
                return vector_losses.compute_huber_loss, (0.0,)
            case "huber":
                return vector_losses.compute_huber_loss, (loss.delta,)
            case "focal" if loss.applies_sigmoid:
                class_weights = (1.0, 1.0) if loss.alpha is None else (loss.alpha, 1 - loss.alpha)
                return vector_losses.compute_sigmoid_focal_loss, (loss.gamma, *class_weights)
            case "focal":
                return vector_losses.compute_softmax_focal_loss, (self.sign, loss.gamma)
            case "dice":
                return vector_losses.compute_dice_loss, (loss.smooth,)
            case "contrastive":
                return vector_losses.compute_contrastive_loss, (loss.margin,)
        self.kind, coefficient = {
            "cross_entropy": (losses.CROSS_ENTROPY, self.sign),
            "binary_cross_entropy": (losses.BINARY_CROSS_ENTROPY, 0.0),
            "mse": (losses.SQUARED_ERROR, 1 / self.src.dims.channels),
            "half_squared": (losses.SQUARED_ERROR, 0.5),
            "rbf_mse": (losses.RBF_DISTANCE, 0.0),
            "rbf_map": (losses.RBF_MAP, loss.j),
            "nll": (losses.NLL, 0.0),
        }[loss.name]
        return losses.make_loss(self.kind), (coefficient,)

    def _describe_targets(self, context: LoweringContext) -> losses.Targets:
        loss, output_layer, has_labels, class_weights = self.config
        applies_sigmoid = isinstance(loss, Loss) and loss.applies_sigmoid
        is_contrastive = isinstance(loss, Loss) and loss.name == "contrastive"
        smoothing = loss.label_smoothing if isinstance(loss, Loss) else 0.0
        class_count = 2 if applies_sigmoid else self.src.dims.channels
        reads_logits = applies_sigmoid and not (output_layer and output_layer.outputs_probabilities)
        data = Ref(Buffer(0, MemorySpace.TARGETS, port=self.port))
        return losses.Targets(
            context.sample_indices,
            data,
            data,
            has_labels,
            is_contrastive or self.src.dims.channels == 1,
            1 - smoothing,
            smoothing / class_count,
            self.sign,
            0.0 if reads_logits else 0.5,
            bool(class_weights),
            np.array(class_weights, np.float32),
        )

    def emit_forward(self, context: LoweringContext) -> Ref:
        if context.request.mode is ExecutionMode.CURVATURE and isinstance(self.config.loss, Loss):
            self.config.loss.check_curvature()
        descriptor = self.src.descriptor
        slot_count = descriptor.sample_count
        width = descriptor.channels
        buffers = losses.LossBuffers(
            outputs=self.src.ref,
            targets=context.allocate_temporary(descriptor.size),
            grads=context.allocate_temporary(descriptor.size),
            results=context.declare_slot_array(MemorySpace.RESULTS, 2, port=self.port),
            row=get_row_layout(descriptor),
        )
        targets = self._describe_targets(context)
        weighting = context.sample_indices, context.declare_slot_array(MemorySpace.SAMPLE_WEIGHTS)
        context.emit(
            losses.fetch_targets, buffers, targets, item_count=slot_count, cycles=slot_count * (40 + 2 * width)
        )
        context.emit(self.kernel, buffers, *self.options, item_count=slot_count, cycles=slot_count * (100 + 6 * width))
        context.emit(losses.apply_sample_weights, buffers, *weighting, item_count=slot_count, cycles=5 * slot_count)
        return buffers.grads

    def emit_backward(self, context: LoweringContext, dst_grad: Ref) -> Iterator[tuple[Value, Ref]]:
        yield self.src, dst_grad
