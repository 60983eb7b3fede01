"""The worker of pool.toml. It counts primes; its range, and so its memory, grows tenfold with each worker index."""

import os
from math import isqrt

limit = 60_000 * 10 ** int(os.environ["AUTOSCALER_WORKER_INDEX"])
is_prime = bytearray([1]) * limit
is_prime[:2] = b"\0\0"
for number in range(2, isqrt(limit) + 1):
    if is_prime[number]:
        is_prime[number * number :: number] = bytearray(len(range(number * number, limit, number)))
print(f"{is_prime.count(1):,} primes below {limit:,}")
