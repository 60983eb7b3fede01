# Set the image in statefulset.yaml, and then: kubectl apply --filename examples/kubernetes
apiVersion: v1
kind: Namespace
metadata:
  name: autoscaler
