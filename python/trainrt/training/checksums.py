"""zlib's CRC-32, as fast as memory can be read."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from zlib_ng.zlib_ng import crc32, crc32_combine

BYTES_PER_THREAD = 8 << 20  # fewer do not pay for starting one


def crc32_of(pieces: Sequence[Any], threads: int = 1) -> int:
    """Of these runs of bytes, joined."""
    threads = min(threads, sum(map(len, pieces)) // BYTES_PER_THREAD)
    if threads > 1:
        # No thread can start at a process limit, or in a pool once the main thread has returned.
        with suppress(RuntimeError):
            return _compute_in_parallel(pieces, threads)
    checksum = 0
    for piece in pieces:
        checksum = crc32(piece, checksum)
    return checksum


def _compute_in_parallel(pieces: Sequence[Any], threads: int) -> int:
    from concurrent.futures import ThreadPoolExecutor  # slow to import

    def share(n: int) -> list[tuple[int, int]]:
        """The checksum and the length of the n-th part of every piece."""
        parts = (p[len(p) * n // threads : len(p) * (n + 1) // threads] for p in pieces)
        return [(crc32(part), len(part)) for part in parts]

    checksum = 0
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(share, range(1, threads))
        for part in chain.from_iterable(zip(share(0), *others, strict=True)):
            checksum = crc32_combine(checksum, *part)
    return checksum
