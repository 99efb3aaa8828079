# The script starts its own processes with mp.spawn, so we start it once in each pod. RANK and WORLD_SIZE count pods.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: spawn
spec:
  launcher: Operator
  replicas: 2
  nprocPerNode: 1
  template:
    spec:
      containers:
      - name: trainer
        image: localhost/elasticjob-worker:dev
        command: [python, /examples/spawn/train.py]
