apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: track
spec:
  replicas: 2
  minReplicas: 1
  checkpointDir: /checkpoints/track   # applying this again resumes from there
  template:
    spec:
      containers:
      - name: trainer
        image: localhost/elasticjob-worker:dev
        command: [torchrun, /examples/track/train.py]
        env:
        - {name: OMP_NUM_THREADS, value: "1"}
        volumeMounts:
        - {name: checkpoints, mountPath: /checkpoints}
      volumes:
      - name: checkpoints
        persistentVolumeClaim: {claimName: checkpoints}
