#!/bin/bash
# Trains on 2 pods, grows to 3, loses rank 0, heals, shrinks to 2 and succeeds. `make demo` runs this.
set -euo pipefail
job=ejob/digits

step() { printf '\n$ %s\n' "$*"; "$@"; }
members() { kubectl get $job -o 'jsonpath={.status.rendezvous.members[*].pod}'; }
rank_zero() { members | cut -d' ' -f1; }
last_log_line() { kubectl logs "$(rank_zero)" --tail=1; }

# await COMMAND PATTERN
await() {
  local deadline=$((SECONDS + 180))
  until "$1" 2>/dev/null | grep "$2"; do
    ((SECONDS < deadline)) || { kubectl describe $job; exit 1; }
    sleep 0.5
  done
}
trains_at() { await last_log_line "^step .* world $1 "; }

kubectl delete $job --ignore-not-found --cascade=foreground >/dev/null
step kubectl apply -f "$(dirname "$0")/job.yaml"
trains_at 2

step kubectl scale $job --replicas=3
trains_at 3

step kubectl delete pod "$(rank_zero)"
await members digits-worker-3
trains_at 3

step kubectl scale $job --replicas=2
trains_at 2

step kubectl wait $job --for=condition=Succeeded --timeout=5m
kubectl logs "$(rank_zero)" | grep -E '^(rank|accuracy)'
step kubectl describe $job
