# A job that resizes in place, as it was stored. Never edit this; add a file for each new format.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  creationTimestamp: "2026-12-25T20:05:13Z"
  generation: 2
  name: in-place
  namespace: default
  resourceVersion: "25679"
  uid: 2713ec9f-3ff9-46b0-84a2-9703abb5660d
spec:
  checkpointDir: /job/saves
  failurePolicy:
    maxRestarts: 1000
    resetAfterSeconds: 1
  minReplicas: 2
  rejoin:
    cooldownSeconds: 0
    policy: Always
    settleSeconds: 30
  rendezvous:
    backend: Managed
    heartbeatTimeoutSeconds: 4
    onClosed: Reopen
  replicas: 3
  resize:
    drainSeconds: 60
    stopGraceSeconds: 5
    strategy: InPlace
  suspend: false
  template:
    spec:
      containers:
      - command:
        - torchrun
        - /job/learn.py
        env:
        - name: POD
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        - name: OMP_NUM_THREADS
          value: "1"
        image: localhost/elasticjob-worker:dev
        name: trainer
        volumeMounts:
        - mountPath: /job
          name: job
          subPath: in-place-8093dd
      volumes:
      - name: job
        persistentVolumeClaim:
          claimName: checkpoints
status:
  conditions:
  - lastTransitionTime: "2026-12-25T20:05:28Z"
    message: Round 3, world size 2
    observedGeneration: 2
    reason: Training
    status: "True"
    type: Running
  - lastTransitionTime: "2026-12-25T20:05:28Z"
    message: On the way to a round of 3 pods
    observedGeneration: 2
    reason: Resizing
    status: "True"
    type: Resizing
  - lastTransitionTime: "2026-12-25T20:05:17Z"
    message: ""
    observedGeneration: 2
    reason: Open
    status: "False"
    type: RendezvousClosed
  history:
  - cause: Started
    pauseMilliseconds: 287
    pods: 2
    round: 1
    time: "2026-12-25T20:05:20Z"
    worldSize: 2
  - cause: ScaledUp
    pauseMilliseconds: 160
    pods: 3
    round: 2
    time: "2026-12-25T20:05:26Z"
    worldSize: 3
  - cause: PodLost
    pauseMilliseconds: 165
    pods: 2
    round: 3
    time: "2026-12-25T20:05:28Z"
    worldSize: 2
  lastCheckpoint:
    path: /job/saves/step-000000102
    step: 102
    time: "2026-12-25T20:05:26Z"
  lastFailure:
    exitCode: 137
    message: ""
    pod: in-place-worker-2
    reason: Killed
    round: 2
    signal: SIGKILL
    time: "2026-12-25T20:05:28Z"
  ledger:
    coordinator: 0
    coordinatorSeen: true
    holdUntil: "2026-12-25T20:05:29Z"
    inheritedBelow: 0
    joined: 0-1
    judgedBelow: 3
    judgedRound: 2
    nextPodIndex: 4
    reopened: 0
    replicas: 3
    setbacks: 0
    templateDigest: 5de2b021
    told: []
    unborn: "3"
    workers: 0-1,3
  observedGeneration: 2
  phase: Running
  rendezvous:
    endpoint: in-place-rendezvous.default.svc:29400
    handler: Managed
    members:
    - pod: in-place-worker-0
      ranks: "0"
    - pod: in-place-worker-1
      ranks: "1"
    round: 3
    waiting:
    - message: not created yet
      pod: in-place-worker-3
      reason: Starting
    worldSize: 2
  replicas: 2
  restarts: 1
  selector: elasticjob.dev/job=in-place,elasticjob.dev/role=worker
  startTime: "2026-12-25T20:05:13Z"
