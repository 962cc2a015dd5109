# An example. It is validated against the schema of Kubernetes, and has not been run on a cluster.
#
# Both Secrets are empty, so no pod starts until you have filled them:
#
#   kubectl apply -f examples/kubernetes/
#   for name in kvferry-key kvferry-api-key; do
#     kubectl patch secret $name --patch-file /dev/stdin <<< "stringData: {key: '$(openssl rand -hex 32)'}"
#   done
#
# What the ranks prove to each other. It takes several keys, one a line, so that one can be rotated with no restart.
apiVersion: v1
kind: Secret
metadata:
  name: kvferry-key
type: Opaque
---
# The bearer token of the front end's clients, and of the front end at the workers.
apiVersion: v1
kind: Secret
metadata:
  name: kvferry-api-key
type: Opaque
