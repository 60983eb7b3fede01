"""Starts a real YARN cluster on loopback, runs ngram_count.py on it with these arguments, and stops it again.

Run it with `make demo-yarn`.
"""

import os
import sys
import tempfile
from pathlib import Path

import ngram_count
from yarn_cluster import end_on_any_signal, yarn_cluster

from autoscaler import AutoscalerError


def main() -> int:
    arguments = ngram_count.parse_arguments()
    arguments.manager = "yarn"
    end_on_any_signal()
    print("Starting a ResourceManager and two NodeManagers...", flush=True)
    with tempfile.TemporaryDirectory(prefix="yarn-") as folder, yarn_cluster(Path(folder)) as cluster:
        print(f"YARN is at {cluster.url}\n")
        os.environ.update(cluster.environment)
        exit_code = ngram_count.run(arguments)
        for app in (cluster.rest("apps")["apps"] or {}).get("app", []):
            print(f"YARN lists {app['id']} as {app['finalStatus']}.")
        return exit_code


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (AutoscalerError, OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
