# kubectl elasticjob convert examples/moving-in/torchelastic.yaml | kubectl apply -f -
apiVersion: elastic.pytorch.org/v1alpha1
kind: ElasticJob
metadata:
  name: from-torchelastic
spec:
  rdzvEndpoint: etcd.default:2379
  minReplicas: 1
  maxReplicas: 3
  replicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: ExitCode
      template:
        spec:
          containers:
          - name: trainer
            image: localhost/elasticjob-worker:dev
            command: [python, -m, torchelastic.distributed.launch]
            args:
            - --nproc_per_node=1
            - /examples/digits/train.py
            - --checkpoint=/checkpoints/$(PET_RDZV_ID)/model.pt
            - --steps=600
            env:
            - {name: OMP_NUM_THREADS, value: "1"}
            volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
          volumes:
          - name: checkpoints
            persistentVolumeClaim: {claimName: checkpoints}
