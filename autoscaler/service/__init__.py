"""What only `autoscaler serve` runs: the Control service, metrics and the directive folder."""
