"""The element types of values."""

from enum import StrEnum


class DType(StrEnum):
    FLOAT32 = "float32"
    INT64 = "int64"
    BOOL = "bool"
    BFLOAT16 = "bfloat16"  # only for arrays coming in and going out
    FLOAT64 = "float64"  # only for an optimizer's settings

    @property
    def itemsize(self) -> int:
        return _ITEM_SIZES[self]


_ITEM_SIZES = {
    DType.FLOAT32: 4,
    DType.INT64: 8,
    DType.BOOL: 1,
    DType.BFLOAT16: 2,
    DType.FLOAT64: 8,
}
