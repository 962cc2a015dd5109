# An example. It is validated against the schema of Kubernetes, and has not been run on a cluster.
#
# Only decode reaches the workers' KV ports, and only the front end their HTTP port. Add your Prometheus to the latter.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
spec:
  podSelector:
    matchLabels: {app: kvferry}
    matchExpressions:
      - {key: role, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: kvferry, role: decode}
      ports:
        - {protocol: TCP, port: 7000, endPort: 7007}  # one for each rank of a pod
    - from:
        - podSelector:
            matchLabels: {app: kvferry, role: front-end}
      ports:
        - {protocol: TCP, port: 8000}
