# kubectl elasticjob convert examples/moving-in/pytorchjob.yaml | kubectl apply -f -
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: from-kubeflow
spec:
  runPolicy:
    backoffLimit: 2
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        spec:
          containers:
          - name: pytorch
            image: localhost/elasticjob-worker:dev
            command: [python, /examples/digits/train.py]
            args: ["--checkpoint=/checkpoints/$(PET_RDZV_ID)/model.pt", --steps=200]
            env:
            - {name: OMP_NUM_THREADS, value: "1"}
            volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
          volumes:
          - name: checkpoints
            persistentVolumeClaim: {claimName: checkpoints}
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
