"""The Nomad backend, which runs each container as a batch job."""
