# In place of coordinator.yaml: three coordinators on different nodes, of which one leads. Give
# them the address of your etcd, and each job a prefix of its own.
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
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: muster-coordinator}
  template:
    metadata:
      labels: {app: muster-coordinator, muster-job: train}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: muster-coordinator}
      # By default, a pod stays on a lost node for five minutes.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
      containers:
        - name: coordinator
          image: muster
          command: [muster, serve, --bind, "0.0.0.0:29510"]
          args: [--etcd, "etcd:2379", --etcd-prefix, /muster-jobs/train, --rollback-after, 10m]
          env:
            - {name: MUSTER_TOKEN_FILE, value: /etc/muster/token}
          ports:
            - {name: muster, containerPort: 29510}
          # No readiness probe: only the leader is ready, which would stall a rolling update.
          livenessProbe:
            httpGet: {path: /healthz, port: muster}
          volumeMounts:
            - {name: token, mountPath: /etc/muster, readOnly: true}
      volumes:
        - {name: token, secret: {secretName: muster, items: [{key: token, path: token}]}}
