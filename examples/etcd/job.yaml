# PyTorch's own etcd rendezvous. Apply etcd.yaml first, or name an etcd of your own. The image needs python-etcd.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: on-etcd
spec:
  replicas: 2
  minReplicas: 1
  rendezvous: {backend: Etcd, endpoint: "etcd:2379"}
  template:
    spec:
      containers:
      - name: trainer
        image: localhost/elasticjob-worker:dev
        command: [torchrun, /examples/digits/train.py]
        args: ["--checkpoint=/checkpoints/$(PET_RDZV_ID)/model.pt", --steps=200]
        volumeMounts:
        - {name: checkpoints, mountPath: /checkpoints}
      volumes:
      - name: checkpoints
        persistentVolumeClaim: {claimName: checkpoints}
