"""The core's data: the ledger, the cluster's nodes, timers, and the effects of a step."""
