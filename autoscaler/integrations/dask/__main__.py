"""The entry point of an `ElasticCluster`'s worker processes."""

import gc
import json
import os
import sys

from autoscaler.integrations.dask.protocol import SETTINGS_VARIABLE

if __name__ == "__main__":
    if SETTINGS_VARIABLE not in os.environ:
        sys.exit("This is a worker's command, which only an ElasticCluster can run.")
    settings = json.loads(os.environ.pop(SETTINGS_VARIABLE))
    sys.path[:] = dict.fromkeys([*settings["path"], *sys.path])

    # Importing Dask takes most of a worker's start-up and creates little garbage, so skip collection meanwhile.
    gc.disable()
    from autoscaler.integrations.dask.worker import main

    gc.freeze()
    gc.enable()
    main(settings)
