"""Prints how a local manager would enforce limits here. It starts in a fifth of the time that a whole pool takes."""

import json
from pathlib import Path

from autoscaler.managers.local.host import Host

host = Host(Path.cwd(), "auto", portable=False)
cgroup = Path("/proc/self/cgroup").read_text().strip()
host.close(containers_remain=False)
print(json.dumps({"name": host.enforcement.name, "note": host.enforcement.note, "cgroup": cgroup}))
