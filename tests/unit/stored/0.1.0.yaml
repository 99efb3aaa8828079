# A running job, as release 0.1.0 stored it. Never edit this; add a file for each new format.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  creationTimestamp: '2026-12-25T15:43:15Z'
  generation: 3
  name: soak
  namespace: default
  resourceVersion: '13060'
  uid: 46213ddd-46c0-4677-81c8-c320a7cfaac8
spec:
  failurePolicy:
    maxRestarts: 1000
    resetAfterSeconds: 20
  minReplicas: 2
  rejoin:
    cooldownSeconds: 0
    policy: Always
    settleSeconds: 30
  rendezvous:
    backend: Managed
    heartbeatTimeoutSeconds: 4
    onClosed: Reopen
  replicas: 2
  suspend: false
  template:
    spec:
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - podAffinityTerm:
              labelSelector:
                matchLabels:
                  elasticjob.dev/role: worker
              topologyKey: kubernetes.io/hostname
            weight: 100
      containers:
      - command:
        - torchrun
        - /job/steps.py
        env:
        - name: POD
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: OMP_NUM_THREADS
          value: '1'
        image: localhost/elasticjob-worker:dev
        name: trainer
        volumeMounts:
        - mountPath: /job
          name: job
          subPath: soak-211d20
      volumes:
      - name: job
        persistentVolumeClaim:
          claimName: checkpoints
status:
  conditions:
  - lastTransitionTime: '2026-12-25T15:48:21Z'
    message: Round 20, world size 2
    observedGeneration: 3
    reason: Training
    status: 'True'
    type: Running
  - lastTransitionTime: '2026-12-25T15:48:21Z'
    message: ''
    observedGeneration: 3
    reason: AtSize
    status: 'False'
    type: Resizing
  - lastTransitionTime: '2026-12-25T15:43:19Z'
    message: ''
    observedGeneration: 3
    reason: Open
    status: 'False'
    type: RendezvousClosed
  history:
  - cause: Fault
    pods: 2
    round: 19
    time: '2026-12-25T15:48:07Z'
    worldSize: 2
  - cause: PodLost
    pods: 2
    round: 20
    time: '2026-12-25T15:48:21Z'
    worldSize: 2
  lastFailure:
    exitCode: 137
    message: ''
    pod: soak-worker-7
    rank: 0
    reason: Killed
    round: 18
    signal: SIGKILL
    time: '2026-12-25T15:48:03Z'
  ledger:
    coordinator: 7
    coordinatorSeen: true
    holdUntil: '2026-12-25T15:47:50Z'
    inheritedBelow: 13
    joined: 7,12
    judgedBelow: 12
    judgedRound: 18
    nextPodIndex: 13
    reopened: 0
    replicas: 2
    setbacks: 0
    templateDigest: fbd952ff
    unborn: ''
    workers: 7,12
  observedGeneration: 3
  phase: Running
  rendezvous:
    endpoint: soak-rendezvous.default.svc:29400
    handler: Managed
    members:
    - pod: soak-worker-7
      ranks: '0'
    - pod: soak-worker-12
      ranks: '1'
    round: 20
    waiting: []
    worldSize: 2
  replicas: 2
  restarts: 0
  selector: elasticjob.dev/job=soak,elasticjob.dev/role=worker
  startTime: '2026-12-25T15:43:15Z'
