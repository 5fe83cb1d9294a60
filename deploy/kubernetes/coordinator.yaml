# One coordinator, which comes back from its volume. The volume holds one job's state.
#   openssl rand -hex 16 | kubectl create secret generic muster --from-file=token=/dev/stdin
#   kubectl apply -f coordinator.yaml -f job.yaml
#   kubectl port-forward coordinator-0 29510     # For the dashboard.
apiVersion: v1
kind: Service
metadata:
  name: coordinator
spec:
  clusterIP: None
  # Clients find out for themselves which coordinator leads, and wait for one that starts.
  publishNotReadyAddresses: true
  selector: {app: muster-coordinator}
  ports:
    - {name: muster, port: 29510}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coordinator
spec:
  serviceName: coordinator
  selector:
    matchLabels: {app: muster-coordinator}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}
  template:
    metadata:
      labels: {app: muster-coordinator}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 65534}
      containers:
        - name: coordinator
          image: muster
          command: [muster, serve, --bind, "0.0.0.0:29510", --state-dir, /state/job]
          # If every pod is lost at once, nobody confirms that the old workers have gone.
          args: [--rollback-after, 10m]
          env:
            - name: MUSTER_TOKEN
              valueFrom: {secretKeyRef: {name: muster, key: token}}
          ports:
            - {name: muster, containerPort: 29510}
          livenessProbe:
            httpGet: {path: /healthz, port: muster}
          readinessProbe:
            httpGet: {path: /readyz, port: muster}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
