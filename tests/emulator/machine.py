"""The emulated machine: its cards, their memory, the current stream, and what the host has done."""

import itertools
import threading
import weakref
from collections import Counter

import numpy as np

from gpunn.backends.cuda.gpu import Limits

# Few multiprocessors keep the grids small, and make threads loop as they do on large problems.
SMALL_CARD = Limits(capability=90, multiprocessors=3, shared_bytes=227 << 10)


class CUDARuntimeError(RuntimeError):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class OutOfMemoryError(MemoryError):
    pass


class Current(threading.local):
    device = 0
    stream = None  # the default stream


class Machine:
    def __init__(self):
        self.current = Current()
        self.calls = Counter()  # of "allocate", "copy", "wait", "launch", "replay", "capture" and "compile"
        self.allocations = weakref.WeakValueDictionary()
        self.launching = threading.Lock()  # the runtime has one set of fibers
        self.reset()

    def reset(self, limits=SMALL_CARD, seed=0):
        self.limits, self.cards, self.largest_allocation = limits, 2, np.inf
        self.seeds = itertools.count(seed << 32)
        self.calls.clear()

    @property
    def recording(self):
        """The list that a capture in progress is filling, or None."""
        return self.current.stream and self.current.stream._recording

    def host_call(self, kind):
        if self.recording is not None:
            raise CUDARuntimeError(900, f"cudaErrorStreamCaptureUnsupported: {kind} during capture")
        self.calls[kind] += 1

    def enqueue(self, action):
        """Do something on the current stream: now, or whenever the graph being captured is launched."""
        if self.recording is None:
            self.calls["launch"] += 1
            action()
        else:
            self.recording.append(action)

    def allocate(self, shape, dtype):
        """Memory of exactly this size, so that the sanitizer sees its ends, and full of NaN."""
        self.host_call("allocate")
        dtype = np.dtype(dtype)
        if dtype.kind not in "buif" or not dtype.isnative:
            raise ValueError(f"Unsupported dtype {dtype}")
        size = int(np.prod(shape)) * dtype.itemsize
        if size > self.largest_allocation:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes (allocated so far: 0 bytes).")
        memory = np.full(size, 0xFF, np.uint8)
        self.allocations[memory.ctypes.data] = memory
        return memory.view(dtype).reshape(shape)

    def memory_from(self, address):
        """The bytes from a device address to the end of its allocation."""
        for start, memory in list(self.allocations.items()):
            if start <= address < start + memory.size:
                return memory[address - start :]
        raise CUDARuntimeError(700, "cudaErrorIllegalAddress")

    def require_device(self, device):
        if device != self.current.device:
            raise ValueError(f"this is on device {device}, but the current device is {self.current.device}")


MACHINE = Machine()
