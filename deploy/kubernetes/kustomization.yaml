# kubectl apply -k deploy/kubernetes
# kubectl port-forward coordinator-0 29510    # For the dashboard.
#
# Give each job a namespace of its own, since the janitor may end any pod there.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - secret.yaml
  - coordinator.yaml  # Or coordinator-etcd.yaml.
  - job.yaml
  - janitor.yaml
images:
  - {name: muster, newName: muster}  # Your image.
configMapGenerator:
  - {name: janitor, files: [janitor.py]}
