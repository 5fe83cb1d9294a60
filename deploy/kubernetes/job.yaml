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
  # `muster run` restarts its workers itself, so a pod seldom fails.
  backoffLimitPerIndex: 2
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget}]}
      # SIGTERM, as from `kubectl delete pod`.
      - {action: Ignore, onExitCodes: {operator: In, values: [143]}}
      # A wrong flag, or a program that cannot be executed.
      - {action: FailJob, onExitCodes: {operator: In, values: [2]}}
  template:
    metadata:
      labels: {app: muster-workers, muster-job: train}
    spec:
      restartPolicy: Never
      # Longer than --grace-period, in which the workers finish their step and leave.
      terminationGracePeriodSeconds: 70
      automountServiceAccountToken: false
      # By default, a pod stays on a lost node for five minutes.
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
      containers:
        - name: workers
          image: muster
          command:
            - sh
            - -c
            # This index's last pod still trains if only its kubelet was lost. Mostly there is none.
            - |
              trap 'exit 143' TERM
              muster drain "$MUSTER_COORDINATOR" --node "$JOB_COMPLETION_INDEX" --timeout 70s >/dev/null 2>&1
              exec muster run -n 2 --nnodes 3 --grace-period 60s -- "$@"
            - sh
          args: [fashion-mnist, --steps, "3000"]
          env:
            # With coordinator-etcd.yaml, add ",coordinator-1.coordinator:29510" and so on.
            - {name: MUSTER_COORDINATOR, value: "coordinator-0.coordinator:29510"}
            - {name: MUSTER_HOSTING, value: provided}
            - {name: MUSTER_TOKEN_FILE, value: /etc/muster/token}
          volumeMounts:
            - {name: token, mountPath: /etc/muster, readOnly: true}
      volumes:
        - {name: token, secret: {secretName: muster, items: [{key: token, path: token}]}}
---
# Only the job's own pods may reach its workers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels: {app: muster-workers, muster-job: train}
  ingress:
    - from:
        - podSelector:
            matchLabels: {muster-job: train}
