apiVersion: v1
kind: ConfigMap
metadata:
  name: autoscaler-pool
  namespace: autoscaler
data:
  pool.toml: |
    name = "example"
    # If workers report, give this pod a stable name with a headless Service: advertise = "autoscaler-0.autoscaler"

    [manager]
    kind = "kubernetes"  # with the pod's own credentials and namespace
    pod_template = { spec = { automountServiceAccountToken = false } }

    [profiles.etl]
    image = "busybox:1.37"
    command = ["sh", "-c", "echo $AUTOSCALER_WORKER_ID is at work; exec sleep inf"]
    workers = 2
    memory = "64MiB"
    cores = 0.1
