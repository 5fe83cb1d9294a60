# The job's token. Kubernetes fills it in, once, with a signed token for an account that has no
# rights and that no pod runs as. To use a token of your own, leave this file out and run:
#   openssl rand -hex 16 | kubectl create secret generic muster --from-file=token=/dev/stdin
apiVersion: v1
kind: ServiceAccount
metadata:
  name: muster-token
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: muster
  annotations: {kubernetes.io/service-account.name: muster-token}
type: kubernetes.io/service-account-token
