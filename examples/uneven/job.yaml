# A pod of 3 processes and a pod of 2 make one world of 5. With GPUs, leave out nprocPerNode and give the group a
# template of its own: each pod then runs one process for each GPU in its limit.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: uneven
spec:
  groups:
  - {name: large, replicas: 1, nprocPerNode: 3}
  replicas: 1
  nprocPerNode: 2
  template:
    spec:
      containers:
      - name: trainer
        image: localhost/elasticjob-worker:dev
        command: [torchrun, /examples/digits/train.py]
        args: ["--checkpoint=/checkpoints/$(PET_RDZV_ID)/model.pt", --steps=60]
        volumeMounts:
        - {name: checkpoints, mountPath: /checkpoints}
      volumes:
      - name: checkpoints
        persistentVolumeClaim: {claimName: checkpoints}
