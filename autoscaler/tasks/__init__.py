"""Runs independent tasks on a pool's workers: the `Executor`, and the queue that it shares with `autoscaler map`."""
