"""Fixed names, and the names of what a job owns."""

GROUP = "elasticjob.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "ElasticJob"
PLURAL = "elasticjobs"

JOB_LABEL = f"{GROUP}/job"
UID_LABEL = f"{GROUP}/job-uid"
ROLE_LABEL = f"{GROUP}/role"
SURPLUS_LABEL = f"{GROUP}/surplus"
CONTAINER_ANNOTATION = f"{GROUP}/container"
DIGEST_ANNOTATION = f"{GROUP}/operator-digest"
SHARE_GPUS_ANNOTATION = f"{GROUP}/share-gpus"
LOG_DIR_ANNOTATION = f"{GROUP}/log-dir"
ENDED_ANNOTATION = f"{GROUP}/ended"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
KUEUE_LABELS = (QUEUE_LABEL, "kueue.x-k8s.io/priority-class")
QUEUE_GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"
WORKER, COORDINATOR = "worker", "coordinator"

# Leaves room for "-worker-" and seven digits in a hostname, which NCCL needs to be unique.
MAX_NAME_LENGTH = 48
MAX_NAME_AND_ROLE_LENGTH = MAX_NAME_LENGTH + len(WORKER)


def pod(job: str, role: str, index: int) -> str:
    return f"{job}-{role}-{index}"


def index_of(pod_name: str) -> int:
    number = pod_name.rpartition("-")[2]
    return int(number) if number.isdecimal() else -1


def service(job: str) -> str:
    return f"{job}-rendezvous"


def host(job: str, namespace: str) -> str:
    return f"{service(job)}.{namespace}.svc"


def last_lines(job: str, uid: str) -> str:
    return f"{job}-last-lines-{uid[:8]}"


def runtime(job: str, uid: str) -> str:
    """The name of the ConfigMap, the Secret and a NetworkPolicy. A job that is created again gets new ones."""
    return f"{job}-runtime-{uid[:8]}"
