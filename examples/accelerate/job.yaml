# `accelerate launch` with no flags and no config file. The spec says how many processes there are.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: accelerate
spec:
  replicas: 2
  template:
    spec:
      containers:
      - name: trainer
        image: localhost/elasticjob-worker:dev
        command: [accelerate, launch, /examples/accelerate/train.py]
