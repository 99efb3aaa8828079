# One trainer at rank 0, and two pods of 16 environments: 33 processes, and no rank handed out by hand.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: rpc
spec:
  launcher: Operator
  groups:
  - {name: trainer, replicas: 1, nprocPerNode: 1}
  replicas: 2
  nprocPerNode: 16
  resize: {strategy: WarmRestart} # 16 processes share one import of torch
  template:
    spec:
      containers:
      - name: trainer
        image: localhost/elasticjob-worker:dev
        command: [python, /examples/rpc/train.py]
