# A real RendezvousClosedError, from PyTorch's stock handler. Worker 0 allows itself 5 s to find a round, and worker 1
# is slow to start. Worker 0 gives up, which closes the rendezvous for everybody. `kubectl describe ejob closed` names
# it; the rendezvous is reopened, and the job finishes.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: closed
spec:
  replicas: 2
  rendezvous:
    backend: C10d
    onClosed: Reopen # try Fail
  template:
    spec:
      containers:
      - name: trainer
        image: localhost/elasticjob-worker:dev
        command:
        - sh
        - -c
        - |
          case $(hostname) in
            *-worker-0) impatience=--rdzv-conf=join_timeout=5 ;;
            *-worker-1) sleep 20 ;;
          esac
          exec torchrun $impatience /examples/digits/train.py --checkpoint=/tmp/model.pt --steps=40
