# One folder of the host, which every node sees.
apiVersion: v1
kind: PersistentVolume
metadata: {name: checkpoints}
spec:
  capacity: {storage: 10Gi}
  accessModes: [ReadWriteMany]
  hostPath: {path: CHECKPOINTS, type: Directory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: checkpoints, namespace: default}
spec:
  accessModes: [ReadWriteMany]
  storageClassName: ""
  volumeName: checkpoints
  resources: {requests: {storage: 10Gi}}
