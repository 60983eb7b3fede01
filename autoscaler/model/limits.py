"""Limits on input. Input beyond them is refused before any work is done on it."""

MAX_POOL_FILE_BYTES = 1024 * 1024
MAX_NESTING = 32
"""The limit on the levels of tables and arrays in a pool file. Each part of a dotted key is a level."""
MAX_KEY_CHARS = 1000
"""The limit on one key in a pool file, or on one part of a dotted key."""
MAX_DOTS_IN_KEYS = 100_000
"""The limit on the dots in all of a pool file's keys and decimal numbers together."""
MAX_INTEGER_DIGITS = 1000
MAX_DIRECTIVE_CHARS = 64 * 1024
MAX_DIRECTIVES_PER_CALL = 10_000
MAX_PROFILES = 10_000
MAX_BASIS_CHAIN = 100
"""The limit on the profiles that one profile inherits from, directly or not."""
MAX_POOL_TEXTS = 2_000_000
"""The limit on the arguments, names and values of all profiles together. An inherited one counts each time."""
MAX_POOL_CHARS = 64 * 1024 * 1024
"""The limit on the characters of all profiles together. Inherited ones count each time."""
MAX_POOL_SHIPMENTS = 50_000
"""The limit on the files and archives of all profiles together. An inherited one counts each time."""
MAX_POOL_PATTERNS = 300
"""The limit on the different `oom_patterns` in a pool file, each of which must be compiled."""
MAX_NAME_CHARS = 100
MAX_REQUEST_ID_CHARS = 200
MAX_WORKERS = 1_000_000
"""The limit on one set point, and on the sum of them all."""
MAX_LAUNCH_CHARS = 256 * 1024
"""The limit on a profile's command, environment, properties, files and archives together."""
MAX_RESOURCES = 32
"""The extended resources that one profile may name."""
MAX_PATTERNS = 100
"""The limit on a profile's `oom_patterns`."""
MAX_PATTERN_CHARS = 500
MAX_SHIPMENTS = 1000
"""The limit on a profile's files, and separately on its archives."""
MAX_TASKS = 2**53 - 1
"""The limit on any count of tasks: waiting, held by a worker, or remaining."""
MAX_TASK_WORKERS = 2000
"""The limit on the workers of an `Executor` or of `map`. One thread serves them all."""
MAX_PICKLE_BYTES = 2 * 1024**3
"""The limit on a task's pickled function, on its arguments, and on its result."""
MAX_INPUTS = 10_000_000
"""The limit on the inputs of one `map`."""
MAX_INPUT_BYTES = 128 * 1024 - 1
"""The limit on one input of `map`, which is Linux's limit on one argument."""
MAX_MEMORY_MB = 1024**3
MAX_SECONDS = 10 * 365 * 86_400
