# A job that trains after a fault, as that commit's operator wrote it. Never edit this; add a file for each new format.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  generation: 1
  name: demo
  namespace: default
  uid: 0123abcd-0000
spec:
  checkpointDir: /checkpoints/demo
  failurePolicy:
    maxRestarts: 3
    resetAfterSeconds: 3600
  launcher: InCommand
  minReplicas: 1
  rejoin:
    cooldownSeconds: 0
    policy: Always
    settleSeconds: 30
  rendezvous:
    backend: Managed
    coordinator: {}
    heartbeatTimeoutSeconds: 4
    onClosed: Reopen
  replicas: 2
  resize:
    drainSeconds: 60
    stopGraceSeconds: 5
    strategy: Auto
  scheduling:
    gang: Auto
  slurmEnv: false
  suspend: false
  template:
    spec:
      containers:
      - command:
        - torchrun
        - /job/steps.py
        image: localhost/elasticjob-worker:dev
        name: trainer
status:
  brief: 'Training. Round 2, world size 2

    Warning: The loss is NaN since step 39. Go back to a checkpoint from before that step. Then check the data, lower the
    learning rate, clip the gradients, or use bfloat16 instead of float16.

    Progress: step 40 of 400, 2 steps/s, loss 0.5, 0:03:00 left, 83% of the time useful

    1 of 3 restarts used. Rank 1 in demo-worker-1 exited with code 1: ValueError: boom

    Last change: Fault in round 2, WarmRestart, a pause of 0.60 s, 3 steps done again'
  conditions:
  - lastTransitionTime: '2027-01-01T00:00:00Z'
    message: Round 2, world size 2
    observedGeneration: 1
    reason: Training
    status: 'True'
    type: Running
  - lastTransitionTime: '2027-01-01T00:00:00Z'
    message: ''
    observedGeneration: 1
    reason: AtSize
    status: 'False'
    type: Resizing
  - lastTransitionTime: '2027-01-01T00:00:00Z'
    message: ''
    observedGeneration: 1
    reason: Open
    status: 'False'
    type: RendezvousClosed
  history:
  - cause: Started
    pods: 2
    round: 1
    time: '2027-01-01T00:00:00Z'
    worldSize: 2
  - cause: Fault
    fallback: the script has changed
    pauseMilliseconds: 600
    pods: 2
    round: 2
    stepsRedone: 3
    strategy: WarmRestart
    time: '2027-01-01T00:00:30Z'
    worldSize: 2
  lastCheckpoint:
    path: /checkpoints/demo/step-40
    step: 40
    time: '2027-01-01T00:00:00Z'
  lastFailure:
    exitCode: 1
    message: 'ValueError: boom'
    pod: demo-worker-1
    rank: 1
    reason: ScriptError
    round: 1
    time: '2027-01-01T00:00:35Z'
  ledgerLine: '{"nextPodIndex":2,"workers":"0-1","joined":"0-1","started":"0-1","replicas":2,"mayGang":true,"mayLearn":true,"templateDigest":"07011ae3","coordinatorSeen":true,"coordinatorAnswered":true,"judgedRound":1,"judgedBelow":2,"told":["d80a1d21"],"countedSeconds":{"useful":25,"waiting":5},"scriptDigest":"07011ae3.0","lastMistake":"44dcdbd9"}'
  observedGeneration: 1
  phase: Running
  problem: NonFinite
  progress:
    lastStep: 400
    loss: '0.5'
    recentLosses: '0.5'
    recentRates: '2'
    seconds:
      pauses: 0
      redone: 0
      slowRank: 0
      stalls: 0
      useful: 25
      waiting: 5
    secondsLeft: 180
    step: 40
    stepsPerSecond: '2'
    time: '2027-01-01T00:00:30Z'
    usefulPercent: 83
  rendezvous:
    endpoint: demo-rendezvous.default.svc:29400
    handler: Managed
    members:
    - pod: demo-worker-0
      ranks: '0'
    - pod: demo-worker-1
      ranks: '1'
    round: 2
    waiting: []
    worldSize: 2
  replicas: 2
  restarts: 1
  selector: elasticjob.dev/job=demo,elasticjob.dev/role=worker
  startTime: '2027-01-01T00:00:00Z'
  warnings:
  - advice: Go back to a checkpoint from before that step. Then check the data, lower the learning rate, clip the gradients,
      or use bfloat16 instead of float16.
    message: The loss is NaN since step 39
    reason: NonFinite
    time: '2027-01-01T00:00:30Z'
