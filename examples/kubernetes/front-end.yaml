# An example. It is validated against the schema of Kubernetes, and has not been run on a cluster.
#
# The front end. Replace the image with one that has kvferry[serve]. It loads the model's tokenizer, and no weights.
apiVersion: v1
kind: ConfigMap
metadata:
  name: front-end
data:
  serve.yaml: |
    model: Qwen/Qwen3-8B
    port: 8000
    context_servers:
      num_instances: 2
      urls: ["prefill-0.prefill:8000", "prefill-1.prefill:8000"]
      cache_transceiver_config: {backend: tcp}
    generation_servers:
      num_instances: 2
      urls: ["decode-0.decode:8000", "decode-1.decode:8000"]
      router: {type: load_balancing}
      cache_transceiver_config: {backend: tcp}
---
apiVersion: v1
kind: Service
metadata:
  name: front-end
spec:
  selector: {app: kvferry, role: front-end}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: front-end
spec:
  replicas: 2
  selector:
    matchLabels: {app: kvferry, role: front-end}
  template:
    metadata:
      labels: {app: kvferry, role: front-end}
    spec:
      enableServiceLinks: false  # or a Service named kvferry-* would set KVFERRY_* variables
      terminationGracePeriodSeconds: 120
      securityContext:
        fsGroup: 1000
      containers:
        - name: front-end
          image: your-kvferry:tag
          command: [kvferry, serve]
          args: [--config=/etc/kvferry/serve.yaml, --attach, --host=0.0.0.0, --drain-timeout=90]
          env:
            - name: KVFERRY_KEY_FILE
              value: /etc/kvferry-key/key
            - name: KVFERRY_API_KEY
              valueFrom: {secretKeyRef: {name: kvferry-api-key, key: key}}
          ports:
            - {name: http, containerPort: 8000}
          lifecycle:
            preStop:
              exec:
                command: [sleep, "10"]  # until the Service sends it no more requests, which a drain would refuse
          startupProbe:
            tcpSocket: {port: http}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:  # not /health, which fails for want of workers too
            tcpSocket: {port: http}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /etc/kvferry, readOnly: true}
            - {name: key, mountPath: /etc/kvferry-key, readOnly: true}
      volumes:
        - name: config
          configMap: {name: front-end}
        - name: key
          secret:
            secretName: kvferry-key
            defaultMode: 0440
            items: [{key: key, path: key}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: front-end
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: kvferry, role: front-end}
