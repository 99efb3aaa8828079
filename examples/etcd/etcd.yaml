# One etcd with its v2 API on, which etcd 3.6 no longer has. It has no authentication and keeps nothing on disk.
apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  selector: {app: etcd}
  ports: [{port: 2379}]
---
apiVersion: v1
kind: Pod
metadata:
  name: etcd
  labels: {app: etcd}
spec:
  containers:
  - name: etcd
    image: quay.io/coreos/etcd:v3.5.21
    command: [etcd]
    args:
    - --data-dir=/tmp/etcd
    - --listen-client-urls=http://0.0.0.0:2379
    - --advertise-client-urls=http://etcd:2379
    - --enable-v2
