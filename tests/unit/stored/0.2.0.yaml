# A job with groups and our launcher, as it was stored. Never edit this; add a file for each new format.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  creationTimestamp: '2026-12-26T09:03:29Z'
  generation: 1
  name: groups
  namespace: default
  resourceVersion: '53212'
  uid: 625bb075-c907-4d08-9b18-7ca03b261471
spec:
  failurePolicy:
    maxRestarts: 3
    resetAfterSeconds: 3600
  groups:
  - name: large
    nprocPerNode: 2
    replicas: 1
  launcher: Operator
  nprocPerNode: 1
  rejoin:
    cooldownSeconds: 0
    policy: Always
    settleSeconds: 30
  rendezvous:
    backend: Managed
    heartbeatTimeoutSeconds: 4
    onClosed: Reopen
  replicas: 1
  resize:
    drainSeconds: 60
    stopGraceSeconds: 5
    strategy: Restart
  scheduling:
    gang: None
    queue: research
  slurmEnv: true
  suspend: false
  template:
    spec:
      containers:
      - command:
        - python
        - -c
        - import time; time.sleep(99)
        image: localhost/elasticjob-worker:dev
        name: trainer
status:
  conditions:
  - lastTransitionTime: '2026-12-26T09:03:34Z'
    message: Round 1, world size 3
    observedGeneration: 1
    reason: Training
    status: 'True'
    type: Running
  - lastTransitionTime: '2026-12-26T09:03:29Z'
    message: ''
    observedGeneration: 1
    reason: AtSize
    status: 'False'
    type: Resizing
  - lastTransitionTime: '2026-12-26T09:03:30Z'
    message: ''
    observedGeneration: 1
    reason: Open
    status: 'False'
    type: RendezvousClosed
  history:
  - cause: Started
    pods: 2
    round: 1
    time: '2026-12-26T09:03:34Z'
    worldSize: 3
  ledger:
    coordinator: 0
    coordinatorSeen: true
    groups:
      large: '0'
    inheritedBelow: 0
    joined: 0-1
    judgedBelow: 0
    judgedRound: 0
    mayGang: true
    nextPodIndex: 2
    reopened: 0
    replicas: 1
    setbacks: 0
    templateDigest: 3aa58046
    told: []
    unborn: ''
    workers: 0-1
  observedGeneration: 1
  phase: Running
  rendezvous:
    endpoint: groups-rendezvous.default.svc:29400
    handler: Managed
    members:
    - pod: groups-large-0
      ranks: 0-1
    - pod: groups-worker-1
      ranks: '2'
    round: 1
    waiting: []
    worldSize: 3
  replicas: 1
  restarts: 0
  selector: elasticjob.dev/job=groups,elasticjob.dev/role=worker
  startTime: '2026-12-26T09:03:29Z'
