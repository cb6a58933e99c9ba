# It needs no disk: after a restart, the nodes restore their usage. Only they can reach it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: valkey
spec:
  # Two at once would each count a part of the requests.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: valkey}
  template:
    metadata:
      labels: {app: valkey}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.2
          command: [valkey-server, --save, "", --maxmemory, 192mb, --protected-mode, "no"]
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 256Mi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: valkey
spec:
  selector: {app: valkey}
  ports:
    - port: 6379
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: valkey
spec:
  podSelector:
    matchLabels: {app: valkey}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: origin-limit}
