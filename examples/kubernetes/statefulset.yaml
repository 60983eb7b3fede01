# To check the pool: kubectl exec --namespace autoscaler autoscaler-0 -- autoscaler status
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: autoscaler
  namespace: autoscaler
spec:
  replicas: 1  # Each extra replica would be a separate pool.
  serviceName: autoscaler
  selector:
    matchLabels: {app.kubernetes.io/name: autoscaler}
  template:
    metadata:
      labels: {app.kubernetes.io/name: autoscaler}
    spec:
      serviceAccountName: autoscaler
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch  # Otherwise each restart would open the private state folder to the group.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: autoscaler
          image: autoscaler:0.1.0  # Built from the Dockerfile here, and pushed where the cluster can pull it.
          args: [serve, /etc/autoscaler/pool.toml, --state-dir, $(AUTOSCALER_STATE_DIR)]
          env:
            - name: AUTOSCALER_STATE_DIR
              value: /var/lib/autoscaler/state
            - name: POD_NAME  # Lets the service find this StatefulSet, to make it the owner of the workers.
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: pool, mountPath: /etc/autoscaler, readOnly: true}
            - {name: state, mountPath: /var/lib/autoscaler}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: pool, configMap: {name: autoscaler-pool}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
