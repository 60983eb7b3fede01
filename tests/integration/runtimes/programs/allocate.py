"""Reserves 300 MiB, or fails, in the way that its first argument names."""

import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

SIZE = 300 << 20

match sys.argv[1]:
    case "main":
        bytes(SIZE)
    case "thread":
        ThreadPoolExecutor().submit(bytes, SIZE).result()
    case "numpy":
        import numpy

        numpy.empty(SIZE, "u1")
    case "too-long":
        import numpy

        numpy.empty((1 << 40, 1 << 40))
    case "thread-limit":
        threading.stack_size(1 << 50)
        threading.Thread().start()
    case "carried-on":
        try:
            bytes(SIZE)
        except MemoryError:
            traceback.print_exc()
        raise KeyError(7)
print("finished")
