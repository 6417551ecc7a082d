# The workload that `cluster workload` applies. It has a web server with a disruption budget, which
# answers on port 30080 of every node, and a DaemonSet called `agent`.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: web}}
      containers:
        - name: web
          image: registry.site.test/k8s/busybox:1
          # The server keeps answering for 3 s after SIGTERM, so that kube-proxy has time to stop
          # sending requests to it.
          args: [-c, "trap 'sleep 3; exit' TERM; hostname >/dev/shm/index.html; httpd -f -h /dev/shm & wait"]
          readinessProbe: {httpGet: {port: 80}, periodSeconds: 2, timeoutSeconds: 5}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  type: NodePort
  selector: {app: web}
  ports: [{port: 80, nodePort: 30080}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: web}
spec:
  minAvailable: 1
  selector: {matchLabels: {app: web}}
---
# An OS image can break this DaemonSet. Its pod is never Ready if the image has the file
# /etc/break-agent, and keeps crashing if the image has /etc/crash-agent.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: agent}
spec:
  selector: {matchLabels: {app: agent}}
  template:
    metadata: {labels: {app: agent}}
    spec:
      volumes: [{name: etc, hostPath: {path: /etc}}]
      containers:
        - name: agent
          image: registry.site.test/k8s/busybox:1
          args:
            - -c
            - |
              trap exit TERM
              [ -e /host/etc/break-agent ] || httpd
              [ ! -e /host/etc/crash-agent ] || { sleep 20; exit 1; }
              sleep 2147483647 & wait
          volumeMounts: [{name: etc, mountPath: /host/etc, readOnly: true}]
          readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 2, timeoutSeconds: 5}
