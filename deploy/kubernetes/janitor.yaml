# Runs janitor.py, which has lost pods replaced without a growing delay.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: janitor
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: janitor
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, delete]}
  # Unlike the right to patch pods, this cannot change what a pod runs.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: janitor
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: janitor}
subjects:
  - {kind: ServiceAccount, name: janitor}
---
# A Deployment replaces the pod of a lost node without help.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: janitor
spec:
  selector:
    matchLabels: {app: muster-janitor}
  template:
    metadata:
      labels: {app: muster-janitor}
    spec:
      serviceAccountName: janitor
      securityContext: {runAsNonRoot: true, runAsUser: 65534}
      terminationGracePeriodSeconds: 1
      tolerations:
        - {key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
        - {key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 10}
      containers:
        - name: janitor
          image: python:3.13-slim
          command: [python3, /janitor/janitor.py, muster-job=train]
          volumeMounts:
            - {name: script, mountPath: /janitor, readOnly: true}
      volumes:
        - {name: script, configMap: {name: janitor}}
