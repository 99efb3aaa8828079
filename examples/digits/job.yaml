apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: digits
spec:
  replicas: 2
  minReplicas: 2
  maxReplicas: 4
  template:
    spec:
      containers:
      - name: trainer
        image: localhost/elasticjob-worker:dev
        command: [torchrun, /examples/digits/train.py]
        # The run id is new for each job, so applying this again trains from the start.
        args: ["--checkpoint=/checkpoints/$(PET_RDZV_ID)/model.pt", --steps=600]
        env:
        - {name: OMP_NUM_THREADS, value: "1"}
        volumeMounts:
        - {name: checkpoints, mountPath: /checkpoints}
      volumes:
      - name: checkpoints
        persistentVolumeClaim: {claimName: checkpoints}
