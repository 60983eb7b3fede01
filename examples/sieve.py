"""The worker of pool.toml: counts primes, in a range and with memory that grow tenfold with its index."""

import os
from math import isqrt

limit = 60_000 * 10 ** int(os.environ["AUTOSCALER_WORKER_INDEX"])
is_prime = bytearray([1]) * limit
is_prime[:2] = b"\0\0"
for number in range(2, isqrt(limit) + 1):
    if is_prime[number]:
        is_prime[number * number :: number] = bytearray(len(range(number * number, limit, number)))
print(f"{is_prime.count(1):,} primes below {limit:,}")
