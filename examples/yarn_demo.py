"""Starts a real YARN cluster on loopback, runs ngram_count.py on it with these arguments, and stops it again.

Run it with `make demo-yarn`.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from yarn_cluster import end_on_any_signal, yarn_cluster

EXAMPLE = Path(__file__).with_name("ngram_count.py")


def main() -> int:
    end_on_any_signal()
    print("Starting a ResourceManager and two NodeManagers...", flush=True)
    with tempfile.TemporaryDirectory(prefix="yarn-") as folder, yarn_cluster(Path(folder)) as cluster:
        print(f"YARN is at {cluster.url}\n", flush=True)
        command = [sys.executable, str(EXAMPLE), *sys.argv[1:], "--manager=yarn"]
        exit_code = subprocess.call(command, env={**os.environ, **cluster.environment})
        for app in (cluster.rest("apps")["apps"] or {}).get("app", []):
            print(f"YARN lists {app['id']} as {app['finalStatus']}.")
        return exit_code


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
