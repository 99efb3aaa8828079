#!/bin/sh
# Usage: launch.sh COMMAND...   Runs the command with the runtime ahead of the image's own PYTHONPATH.
PYTHONPATH=${0%/*}/runtime.zip${PYTHONPATH:+:$PYTHONPATH}
export PYTHONPATH
[ -z "$ELASTICJOB_SLURM_JOB" ] || PATH=${0%/*}:$PATH # for scontrol

if [ "$ELASTICJOB_LAUNCHER" = Operator ]; then
  case ${1##*/} in
  python | python[0-9]*) set -- "$1" -m elasticjob.agent "$@" ;;
  *) set -- "$(command -v python || echo python3)" -m elasticjob.agent "$@" ;;
  esac
fi

if [ -n "$ELASTICJOB_MASK" ]; then
  # The image's own Python may lie beside the command, and an older one may come first in PATH.
  for elasticjob_python in python python3 "${1%/*}/python" ""; do
    "$elasticjob_python" -I -S -c 'import sys; sys.exit(sys.hexversion < 0x03090000)' 2>/dev/null && break
  done
  if [ -n "$elasticjob_python" ]; then
    set -- "$elasticjob_python" -I -S -c 'import sys
sys.path.insert(0, sys.argv[1])
from elasticjob.boot.masked_command import run
run(sys.argv[2:])' "${0%/*}/runtime.zip" "$@"
  else
    echo "elasticjob: Secrets are not masked in this log, because PATH holds no Python 3.9 or newer" >&2
  fi
fi

# dash drops variables whose names hold dots or hyphens, so those are handed on through env.
# Newlines in their values travel as \001 meanwhile.
elasticjob_words=$#
while IFS= read -r elasticjob_entry; do
  case ${elasticjob_entry%%=*} in
  *[!A-Za-z0-9_]* | [0-9]*)
    elasticjob_entry=$(printf '%s.' "$elasticjob_entry" | tr '\001' '\n')
    set -- "${elasticjob_entry%.}" "$@"
    ;;
  esac
done <<END
$(tr '\000\n' '\n\001' </proc/$$/environ)
END
[ $# -eq "$elasticjob_words" ] || set -- env -- "$@"
exec "$@"
