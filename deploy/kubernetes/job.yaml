# Three pods of two workers each, for the coordinator of coordinator.yaml or coordinator-etcd.yaml.
# A pod's successor has its index, and so its ranks, and heals from the others.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  backoffLimit: 100
  podReplacementPolicy: Failed
  template:
    metadata:
      labels: {muster-job: train}
    spec:
      restartPolicy: Never
      # Longer than --grace-period, in which the workers finish their step and leave.
      terminationGracePeriodSeconds: 70
      automountServiceAccountToken: false
      containers:
        - name: workers
          image: muster
          command: [muster, run, -n, "2", --nnodes, "3", --grace-period, 60s, --]
          args: [fashion-mnist, --steps, "3000"]
          env:
            # With coordinator-etcd.yaml, add ",coordinator-1.coordinator:29510" and so on.
            - {name: MUSTER_COORDINATOR, value: "coordinator-0.coordinator:29510"}
            - {name: MUSTER_HOSTING, value: provided}
            - name: MUSTER_TOKEN
              valueFrom: {secretKeyRef: {name: muster, key: token}}
---
# Training data is not encrypted, so only the job's own pods may reach its workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels: {muster-job: train}
  ingress:
    - from:
        - podSelector:
            matchLabels: {muster-job: train}
