"""Which kernel is fastest for one pass of a convolution. docs/convolutions.md has the table."""

from math import prod

from trainrt.compiler import rules
from trainrt.graph import Node
from trainrt.ops.image.convolution import ConvolutionData, ConvolutionPass, ConvolutionWeights
from trainrt.ops.image.layout import is_stored_channels_first

# The other kernels have channels in the vector lanes. These many leave so many lanes idle that
# copying the images to planes pays.
VERY_FEW_CHANNELS = rules.VECTOR_CHANNELS // 4
FEW_CHANNELS = rules.VECTOR_CHANNELS // 2
SOME_CHANNELS = 2 * rules.VECTOR_CHANNELS

# Winograd's transforms cost as much for any number of channels up to a vector's. The products that
# they save must have this many channels on each side, and this many pairs of channels.
WINOGRAD_CHANNELS, WINOGRAD_PAIRS = 6, 128


def fastest_kernel(node: Node, op: ConvolutionPass, constant_filters: bool) -> str:
    if op.geometry.is_depthwise:
        few = op.geometry.groups <= VERY_FEW_CHANNELS
        return "planar" if few and _fits_planes(node, op) else "depthwise"
    if _suits_winograd(node, op, constant_filters):
        return "winograd"
    choose = _weight_gradient_kernel if isinstance(op, ConvolutionWeights) else _image_kernel
    kernel = choose(node, op)
    if kernel == "planar_source" and not _has_small_filters(op):
        return "convolution"
    if kernel in ("planar", "planar_source") and not _fits_planes(node, op):
        return "convolution"
    return kernel


def _image_kernel(node: Node, op: ConvolutionPass) -> str:
    """For forward and the data gradient."""
    geometry, (read, written) = op.geometry, _channels(op)
    if geometry.is_strided and isinstance(op, ConvolutionData):
        # oneDNN is slow at these, whatever the channels.
        return "planar" if written <= SOME_CHANNELS - FEW_CHANNELS else "planar_source"
    if written <= VERY_FEW_CHANNELS:
        return "planar"
    if _would_transpose_much(node, op):
        # With one vector of results, `planar_source` loads a value for every multiplication.
        few = FEW_CHANNELS if geometry.is_pointwise else rules.VECTOR_CHANNELS
        return "planar" if written <= few else "planar_source"
    short_sums = prod(geometry.kernel) < 9
    most_for_onednn = SOME_CHANNELS if short_sums else rules.VECTOR_CHANNELS
    if geometry.is_strided:
        most_for_onednn = FEW_CHANNELS + VERY_FEW_CHANNELS
    if read <= FEW_CHANNELS and written > most_for_onednn:
        return "planar_source"
    if geometry.is_pointwise or (geometry.is_strided and geometry.groups == 1):
        # With so few products for each value of the source, copying it weighs more.
        planar = written <= FEW_CHANNELS and read <= rules.VECTOR_CHANNELS
    elif not short_sums and is_stored_channels_first(node.input) and written <= most_for_onednn:
        planar = True  # oneDNN needs a copy too
    else:
        lanes = written + -written % rules.VECTOR_CHANNELS
        planar = written <= 0.75 * lanes
    return "planar" if planar else "convolution"


def _weight_gradient_kernel(node: Node, op: ConvolutionPass) -> str:
    geometry, (inputs, outputs) = op.geometry, _channels(op)
    wide = inputs >= rules.VECTOR_CHANNELS

    def has_rows_of(pixels: int) -> bool:
        row = op.images(node)[1].shape[-2]
        return geometry.is_pointwise or node.graph.env.at_least(row, pixels)

    if _would_transpose_much(node, op):
        return "planar" if outputs <= FEW_CHANNELS else "planar_source"
    if wide and geometry.groups == 1 and has_rows_of(rules.LONG_ROW):
        return "tap_products"
    if geometry.is_strided and max(geometry.dilation) > 1:
        return "planar"  # oneDNN would unfold the image for a GEMM
    if wide:
        return "planar" if outputs <= VERY_FEW_CHANNELS else "convolution"
    few = VERY_FEW_CHANNELS if geometry.is_pointwise or geometry.groups > 1 else FEW_CHANNELS
    if outputs <= few and has_rows_of(rules.VECTOR_CHANNELS):
        return "planar"
    return "convolution" if geometry.is_pointwise or outputs <= SOME_CHANNELS else "planar_source"


def _channels(op: ConvolutionPass) -> tuple[int, int]:
    """Of one group: the source's, and the result's, which oneDNN has in the lanes."""
    outputs, inputs, *_ = op.geometry.filters
    outputs //= op.geometry.groups
    return (outputs, inputs) if isinstance(op, ConvolutionData) else (inputs, outputs)


def _would_transpose_much(node: Node, op: ConvolutionPass) -> bool:
    """Whether making the source channels-last, which planes skip, would be much of the work."""
    geometry = op.geometry
    if isinstance(op, ConvolutionData) or not (geometry.is_pointwise or geometry.is_strided):
        return False
    fits = _has_small_filters(op) and geometry.filters[1] > VERY_FEW_CHANNELS
    return fits and is_stored_channels_first(node.input)


def _has_small_filters(op: ConvolutionPass) -> bool:
    """With `planar_source`, each thread transposes them, and reads them for every few pixels."""
    return op.geometry.groups == 1 and prod(op.geometry.filters) <= rules.CORE_CACHE_FLOATS // 8


def _fits_planes(node: Node, op: ConvolutionPass) -> bool:
    """Unless padding, or pixels that the stride skips, would be most of the planes."""
    geometry, outputs = op.geometry, op.images(node)[1].shape[1:-1]
    axes = zip(outputs, geometry.kernel, geometry.stride, geometry.dilation, strict=True)
    return all(
        step <= max(taps, 4) and node.graph.env.at_least(extent, (taps - 1) * gap // step)
        for extent, taps, step, gap in axes
    )


def _suits_winograd(node: Node, op: ConvolutionPass, constant_filters: bool) -> bool:
    filters, stride, _, dilation, groups = op.geometry
    if len(filters) != 4 or groups > 1:
        return False
    if op.geometry.is_strided and (isinstance(op, ConvolutionData) or max(dilation) > 1):
        return False
    # Filters are cut into 3×3 pieces, whose taps lie one stride apart. Most must be real taps.
    axes = zip(filters[2:], stride, strict=True)
    pieces = prod(sum(tap // step % 3 == 0 for tap in range(taps)) for taps, step in axes)
    if prod(filters[2:]) < 0.6 * 9 * pieces:
        return False
    if min(filters[:2]) < WINOGRAD_CHANNELS or prod(filters[:2]) < WINOGRAD_PAIRS * pieces:
        return False
    if _channels(op)[1] <= FEW_CHANNELS and not isinstance(op, ConvolutionWeights):
        return False
    env = node.graph.env
    tiles, *extents, _ = op.images(node)[1].shape
    for extent, gap in zip(extents, dilation, strict=True):
        # A smaller image would leave most of each tile empty.
        if not env.at_least(extent, 3 * gap):
            return False
        tiles *= (extent + 4 * gap - 1) // (4 * gap) * gap
    least = rules.WINOGRAD_TILES_IF_CONSTANT if constant_filters else rules.WINOGRAD_TILES
    if pieces > 1:  # each thread also has to gather them
        least = 2 * rules.WINOGRAD_TILES_IF_CONSTANT * node.graph.threads
    return env.at_least(tiles, least)
