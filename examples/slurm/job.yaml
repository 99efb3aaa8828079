# train.sbatch as an ElasticJob. The script is unchanged.
apiVersion: elasticjob.dev/v1alpha1
kind: ElasticJob
metadata:
  name: from-slurm
spec:
  launcher: Operator # srun
  slurmEnv: true
  replicas: 2 # --nodes
  nprocPerNode: 2 # --ntasks-per-node
  activeDeadlineSeconds: 3600 # --time
  template:
    spec:
      containers:
      - name: trainer
        image: localhost/elasticjob-worker:dev
        command: [python, /examples/slurm/train.py]
