# shellcheck shell=bash
# A "part" is the control plane (control) or a node (node1, ...): one PID namespace each.

# pid_of PART prints the pid of its first process, and fails if that pid is gone or was reused.
pid_of() {
  local pid
  pid=$(cat "$RUN/$1/pid" 2>/dev/null) &&
    grep -qsE ":pids:.*/$NAME/$1(/|\$)" "/proc/$pid/cgroup" && echo "$pid"
}
is_gone() { ! pid_of "$1"; }

# The kernel kills everything in a PID namespace when its first process dies.
kill_part() {
  local pid
  if pid=$(pid_of "$1"); then kill -KILL "$pid"; wait_for 60 is_gone "$1"; fi
}

# become PART: record our pid as the host sees it, and move to the part's cgroups.
become() {
  local pid dir
  read -r pid _ </proc/self/stat # still the host's /proc
  while read -r dir; do
    mkdir -p "$dir/$1"
    echo 0 >"$dir/$1/cgroup.procs"
  done <"$RUN/cgroups"
  echo "$pid" >"$RUN/$1/pid"
  mount -t proc proc /proc
}

# detach LOG COMMAND...: run in the background with none of the caller's environment.
detach() {
  local log=$1; shift
  setsid --fork env -i PATH="$PATH" CLUSTER_STATE="$STATE" "$@" </dev/null >>"$log" 2>&1
}
