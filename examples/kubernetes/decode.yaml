# An example. It is validated against the schema of Kubernetes, and has not been run on a cluster.
#
# The decode workers. Replace the image with one that has vLLM and kvferry.
apiVersion: v1
kind: Service
metadata:
  name: decode
spec:
  clusterIP: None  # each pod gets a name that outlives it, such as decode-0.decode
  publishNotReadyAddresses: true  # the front end judges a worker itself, and must find one that drains
  selector: {app: kvferry, role: decode}
  ports:
    - {name: http, port: 8000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: decode
spec:
  serviceName: decode
  replicas: 2  # as many as there are urls in front-end.yaml
  podManagementPolicy: Parallel
  minReadySeconds: 15  # for the front end to take a new pod in before the next is replaced
  selector:
    matchLabels: {app: kvferry, role: decode}
  template:
    metadata:
      labels: {app: kvferry, role: decode}
    spec:
      enableServiceLinks: false  # or a Service named vllm would set VLLM_PORT, and one named kvferry-* KVFERRY_*
      terminationGracePeriodSeconds: 120
      securityContext:
        fsGroup: 1000
      containers:
        - name: vllm
          image: your-vllm-with-kvferry:tag
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-8B
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=90  # under the grace period, and over your longest answer
            - --middleware=kvferry.engines.vllm.KVPathMiddleware
            # Further ranks count up from the port. tcp needs no other port; nixl and ucx open their own.
            - >-
              --kv-transfer-config={"kv_connector": "KVFerryConnector",
              "kv_connector_module_path": "kvferry.engines.vllm", "kv_role": "kv_consumer",
              "kv_connector_extra_config": {"port": 7000, "backend": "tcp"}}
          env:
            - name: KVFERRY_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: KVFERRY_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: KVFERRY_KEY_FILE
              value: /etc/kvferry-key/key
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: kvferry-api-key, key: key}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: kv, containerPort: 7000}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 240
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            exec:
              command: [sh, -c, 'exec kvferry doctor --peer "$KVFERRY_HOST:7000" --backend tcp']
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 2
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: key, mountPath: /etc/kvferry-key, readOnly: true}  # whole, since a subPath is never updated
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: key
          secret:
            secretName: kvferry-key
            defaultMode: 0440
            items: [{key: key, path: key}]
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: decode
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: kvferry, role: decode}
