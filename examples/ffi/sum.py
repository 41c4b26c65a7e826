"""collrs run -n 4 -- python3 sum.py"""

import sys
from ctypes import CDLL, byref, c_char_p, c_double, c_int, c_size_t, c_void_p

FLOAT64, SUM = 8, 0

collrs = CDLL("libcollrs.so.0")
collrs.collrsGetLastError.restype = c_char_p


def check(result: int) -> None:
    if result != 0:
        sys.exit(collrs.collrsGetLastError(None).decode())


comm, rank = c_void_p(), c_int()
check(collrs.collrsCommInitFromEnv(byref(comm)))
check(collrs.collrsCommUserRank(comm, byref(rank)))
value = c_double(rank.value + 1)
check(collrs.collrsAllReduce(byref(value), byref(value), c_size_t(1), FLOAT64, SUM, comm, None))
check(collrs.collrsCommDestroy(comm))
sys.stdout.write(f"rank {rank.value}: {value.value:g}\n")
