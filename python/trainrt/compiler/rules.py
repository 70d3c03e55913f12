"""The thresholds behind the compiler's choices.

They come from measurements, and nothing is timed at run time, so that runs repeat bit for bit.
Work is counted in matmul operations: a core does about 100 to 250 million in a millisecond.
"""

import os

_SC_LEVEL2_CACHE_SIZE = 191  # glibc's name for it, which Python does not list
CORE_CACHE_FLOATS = (max(os.sysconf(_SC_LEVEL2_CACHE_SIZE), 0) or 1 << 20) // 4

# A thread joins the team only if it gets this much work, which pays for waking it.
WORK_PER_THREAD = 2_000_000

# Below this, every thread computes an op for itself, which is cheaper than waiting at a barrier.
WORK_TO_DIVIDE = 100_000

# A weight of this many elements fills a core's own cache. Unless it meets many rows, the threads
# divide the weight instead of the batch, and so need no copy each of its gradient.
LARGE_WEIGHT = CORE_CACHE_FLOATS * 3 // 4

# The threads divide a recurrent weight of this many elements, if each would get this few rows.
WIDE_RECURRENCE, ROWS_IF_WIDE = CORE_CACHE_FLOATS * 3 // 8, 2
VERY_WIDE_RECURRENCE, ROWS_IF_VERY_WIDE = CORE_CACHE_FLOATS * 2, 8
# They also do if their copies of the weights' gradients would be this many times the layer's gates.
COPIES_PER_GATE = 8
# Copies never exceed both the gates and this many elements. If the weights are too narrow to
# divide, the team shrinks instead.
GRADIENT_COPIES = 1 << 22

# A matrix is packed if it is constant or meets this many products, and is not so narrow that
# padding would be most of it.
USES_TO_PACK = 3
COLUMNS_TO_PACK = 32
# A recurrent layer's input weights of this many elements are not packed for so few rows.
COSTLY_TO_PACK, ROWS_READ_AT_ONCE = CORE_CACHE_FLOATS * 4, 256

# `fit` caches a frozen prefix if that saves this share of forward's work, after paying for this
# many passes over the cached values.
SHARE_TO_CACHE = 0.2
CACHE_READ_PASSES = 4

# Writes to a part of a buffer of this many elements are logged, if that is cheaper than copying the
# buffer. Logging or looking up one element costs as much as copying this many.
MIN_LOGGED_STATE_SIZE = 1 << 14
LOGGED_ELEMENT_COST = 16

# As many as fill a vector. convolution_kernels.py has the rules that count channels.
VECTOR_CHANNELS = 16
# Transforming the filters for Winograd's method costs as much as a few tiles of 4×4 outputs. So
# does reordering them for oneDNN, unless they are constant.
WINOGRAD_TILES = 2
WINOGRAD_TILES_IF_CONSTANT = 8
# A row of this many pixels makes a matrix product of its own worth starting.
LONG_ROW = 32
