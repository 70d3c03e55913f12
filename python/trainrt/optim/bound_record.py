"""What lets a step prove that an update is finite without reading the parameter or its state."""

import numpy as np

from trainrt.runtime import Storage


class BoundRecord:
    """The operands of `BoundRecord` in fused/optimizer.hpp, whose kernels maintain `fields`."""

    def __init__(self, parameter: Storage) -> None:
        self.version = Storage((1,), np.int64)
        self.version.array = parameter.version  # the counter itself, so kernels see every write
        self.fields = Storage((3,), np.int64)
        self.invalidate()

    def invalidate(self) -> None:
        """The next step computes the update on a copy first."""
        self.fields.write(-1)
