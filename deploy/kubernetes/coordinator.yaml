# One coordinator, which comes back from its volume. The volume holds one job's state.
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
      labels: {app: muster-coordinator, muster-job: train}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 65534}
      # By default, a pod stays on a lost node for five minutes.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
      containers:
        - name: coordinator
          image: muster
          command: [muster, serve, --bind, "0.0.0.0:29510", --state-dir, /state/job]
          # If every pod is lost at once, nobody confirms that the old workers have gone.
          args: [--rollback-after, 10m]
          env:
            - {name: MUSTER_TOKEN_FILE, value: /etc/muster/token}
          ports:
            - {name: muster, containerPort: 29510}
          livenessProbe:
            httpGet: {path: /healthz, port: muster}
          readinessProbe:
            httpGet: {path: /readyz, port: muster}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: token, mountPath: /etc/muster, readOnly: true}
      volumes:
        - {name: token, secret: {secretName: muster, items: [{key: token, path: token}]}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
