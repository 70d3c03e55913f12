"""Replaces a file so that neither a kill nor a power cut can tear it."""

import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainrt.training.signal_handlers import DeferredHandlers

_PARTIAL = ".trainrt-partial-"


def require_writable(path: Path) -> Path:
    """The file that writing to `path` would replace: a link's target, not the link."""
    path = path.resolve() if path.is_symlink() else path.absolute()
    if path.exists() and not path.is_file():  # in this order, since another writer may create it
        raise OSError(f"cannot write '{path}', which is not a regular file; name one")
    directory = path.parent
    if not directory.is_dir():
        raise FileNotFoundError(f"cannot write '{path}': its directory does not exist; make it")
    if not os.access(directory, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write '{path}': its directory is read-only; choose another")
    return path


@contextmanager
def replacing(path: Path, check: Callable[[], None] | None = None) -> Iterator[Path]:
    """Gives a file to write. Whatever happens, `path` holds the old file or the whole new one.

    `check` raises if the file at `path` must not be replaced. It is atomic with the rename, with
    respect to other writers that pass one.
    """
    path = require_writable(path)
    directory = path.parent
    _remove_abandoned(directory)
    try:
        mode = stat.S_IMODE(path.stat().st_mode)
    except FileNotFoundError:
        mode = None
    # The old file may be private, so its successor is too until it has the same mode.
    with _locked_partial(directory, 0o666 if mode is None else 0o600) as (partial, descriptor):
        yield partial
        if mode is not None:
            os.fchmod(descriptor, mode)
        os.fsync(descriptor)  # or the new name could reach the disk before the contents
        if check is None:
            partial.replace(path)
        else:
            with DeferredHandlers():  # a handler that saves would wait for this writer's lock
                _rename_if_allowed(partial, path, check)
                _unlock_file(descriptor)
    with _opened(directory, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def _rename_if_allowed(partial: Path, path: Path, check: Callable[[], None]) -> None:
    while True:
        try:
            os.link(partial, path)  # unlike a rename, it fails if another writer came first
        except OSError:
            if not path.exists():  # the file system has no hard links
                partial.replace(path)
                return
        else:
            partial.unlink(missing_ok=True)
            return
        # NFS locks a file exclusively only if it is open for writing.
        flags = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
        with _opened(path, flags) as descriptor:
            try:
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                # The lock's previous holder may have replaced the file.
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    check()
                    partial.replace(path)
                    return
            finally:
                _unlock_file(descriptor)


def _unlock_file(descriptor: int) -> None:
    """Closing is not enough, since a child that was forked meanwhile shares the lock."""
    with suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextmanager
def _locked_partial(directory: Path, mode: int) -> Iterator[tuple[Path, int]]:
    """A new file. The kernel releases its lock however this process ends."""
    while True:
        partial = directory / f"{_PARTIAL}{os.urandom(8).hex()}"
        try:
            with _opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode) as descriptor:
                with suppress(OSError):  # on a file system without locks, nothing is swept either
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Another writer may have taken it for abandoned before it was locked.
                if partial.exists():
                    yield partial, descriptor
                    return
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def _remove_abandoned(directory: Path) -> None:
    """What writers that were killed have left."""
    with os.scandir(directory) as entries:
        partials = [directory / each.name for each in entries if each.name.startswith(_PARTIAL)]
    for partial in partials:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), _opened(partial, flags) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()


@contextmanager
def _opened(path: Path, flags: int, mode: int = 0) -> Iterator[int]:
    descriptor = os.open(path, flags, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
