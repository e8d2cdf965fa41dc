"""How one micro-batch of a tensor lies in memory."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from fastconv.compiler.program import Offsets, Ref, make_offsets, round_up_to_lanes
from fastconv.graph import Shape
from fastconv.microkernels.batch import SlotOffsets
from fastconv.microkernels.samples import ImageDims
from fastconv.runtime.cpu import LANES


class Layout(Enum):
    """NHWC and HWCN are both (images, height, width, padded_channels), so most microkernels serve either.

    In NHWC, the lanes past the last channel hold finite values, and zeros in a gradient. In HWCN, the samples
    fill one vector.
    """

    HWCN = auto()
    NHWC = auto()
    NCHW = auto()


@dataclass(frozen=True)
class TensorDescriptor:
    layout: Layout
    sample_count: int
    channels: int
    height: int
    width: int

    @property
    def pixel_count(self) -> int:
        return self.height * self.width

    @property
    def image_count(self) -> int:
        return 1 if self.layout is Layout.HWCN else self.sample_count

    @property
    def row_count(self) -> int:
        """The pixels of all images: the rows of the tensor as a matrix of `padded_channels` columns."""
        return self.image_count * self.pixel_count

    @property
    def padded_channels(self) -> int:
        """The elements of one pixel in NHWC or HWCN, a whole number of vectors."""
        return self.channels * LANES if self.layout is Layout.HWCN else round_up_to_lanes(self.channels)

    @property
    def pixel_stride(self) -> int:
        return 1 if self.layout is Layout.NCHW else self.padded_channels

    @property
    def channel_stride(self) -> int:
        return self.pixel_count if self.layout is Layout.NCHW else LANES if self.layout is Layout.HWCN else 1

    @property
    def image_size(self) -> int:
        return self.pixel_count * (self.channels if self.layout is Layout.NCHW else self.padded_channels)

    @property
    def sample_stride(self) -> int:
        return 1 if self.layout is Layout.HWCN else self.image_size

    @property
    def size(self) -> int:
        return self.image_count * self.image_size

    def with_layout(self, layout: Layout) -> TensorDescriptor:
        return replace(self, layout=layout)

    def get_pixel_offsets(self, rows: Offsets, columns: Offsets) -> Offsets:
        """The offsets of the pixels `rows` x `columns` in one image."""
        return make_offsets(rows * (self.width * self.pixel_stride), columns * self.pixel_stride)

    def repeat_over_images(self, offsets: Offsets) -> Offsets:
        """Offsets within one image, for every image."""
        return make_offsets((self.image_count, self.image_size), offsets)

    def get_slot_offsets(self, ref: Ref, micro_batch_count: int = 1) -> SlotOffsets:
        """Where each slot's sample is, through `micro_batch_count` copies of the buffer."""
        samples = make_offsets((micro_batch_count, ref.buffer.size), (self.sample_count, self.sample_stride))
        return SlotOffsets(samples, self.channel_stride, self.pixel_stride)


def get_image_dims(shape: Shape) -> ImageDims:
    """A series is one row of pixels, and a flat sample is one pixel."""
    return ImageDims(shape[0], shape[1] if len(shape) == 3 else 1, shape[-1] if len(shape) > 1 else 1)
