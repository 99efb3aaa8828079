#!/bin/bash
# Trains on 2 pods, grows to 3, loses rank 0, heals, shrinks to 2 and succeeds. `make demo` runs this.
set -euo pipefail
job=ejob/digits

step() { printf '\n$ %s\n' "$*"; "$@"; }
rank_zero() { kubectl get $job -o 'jsonpath={.status.rendezvous.members[0].pod}'; }
progress() { kubectl logs "$(rank_zero)" --tail=1 2>/dev/null || true; }

# Waits until the script's own log shows a step at this world size.
trains_at() {
  local deadline=$((SECONDS + 180))
  until progress | grep "^step .* world $1 "; do
    ((SECONDS < deadline)) || { kubectl describe $job; exit 1; }
    sleep 0.5
  done
}

kubectl delete $job --ignore-not-found --cascade=foreground >/dev/null
step kubectl apply -f "$(dirname "$0")/job.yaml"
trains_at 2

step kubectl scale $job --replicas=3
trains_at 3

step kubectl delete pod "$(rank_zero)"
kubectl wait $job --for='jsonpath={.status.rendezvous.members[2].pod}=digits-worker-3' --timeout=3m >/dev/null
trains_at 3

step kubectl scale $job --replicas=2
trains_at 2

step kubectl wait $job --for=condition=Succeeded --timeout=5m
kubectl logs "$(rank_zero)" | grep -E '^(rank|accuracy)'
step kubectl describe $job
