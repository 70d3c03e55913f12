"""Programs, storage and threads. Only this package imports the extension."""

from trainrt.runtime import loading  # noqa: F401
from trainrt.runtime._native import Guards, measure_fma_peak, onednn_version, vector_target
from trainrt.runtime.executable import Executable, Program
from trainrt.runtime.storage import Storage
from trainrt.runtime.threads import get_num_threads, set_num_threads

__all__ = [
    "Executable",
    "Guards",
    "Program",
    "Storage",
    "get_num_threads",
    "measure_fma_peak",
    "onednn_version",
    "set_num_threads",
    "vector_target",
]
