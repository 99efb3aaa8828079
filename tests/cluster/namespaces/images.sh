# shellcheck shell=bash
# Images without a registry: buildah on a Debian base made here, with wheels that pip fetched beforehand.

buildah_() { unshare --mount buildah --root "$IMAGES/store" --runroot "$IMAGES/runroot" --storage-driver overlay "$@"; }

# bud NAME BUILDAH_ARGS...: build localhost/NAME:dev and save it as an archive.
bud() {
  local name=$1 tag=localhost/$1:dev; shift
  buildah_ bud --isolation chroot --pull-never --layers -t "$tag" "$@" &>"$IMAGES/$name.log" ||
    die "$(tail -n 30 "$IMAGES/$name.log")"
  rm -f "$IMAGES/$name.partial"
  buildah_ push -q "$tag" "docker-archive:$IMAGES/$name.partial:$tag"
  mv "$IMAGES/$name.partial" "$IMAGES/$name.tar"
}

# from_rootfs NAME CMD, from $IMAGES/context/rootfs.tar
from_rootfs() {
  printf '%s\n' 'FROM scratch' 'ADD rootfs.tar /' "CMD $2" \
    'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' >"$IMAGES/context/Dockerfile"
  bud "$1" "$IMAGES/context"
  rm -rf --one-file-system "$IMAGES/context"
}

build_pause_image() {
  [ ! -f "$IMAGES/busybox.tar" ] || return 0
  local root=$IMAGES/context/root
  mkdir -p "$root/bin"
  cp /bin/busybox "$root/bin/"
  chroot "$root" /bin/busybox --install -s /bin
  tar -C "$root" -cf "$IMAGES/context/rootfs.tar" .
  from_rootfs busybox '["/bin/sleep", "2147483647"]'
}

build_base_image() {
  [ ! -f "$IMAGES/base.tar" ] || return 0
  mkdir -p "$IMAGES/context"
  unshare --mount mmdebstrap --quiet --variant minbase --include python3,python3-venv bookworm \
    "$IMAGES/context/rootfs.tar"
  from_rootfs base '["python3"]'
}

build_image() {
  local python=$ROOT/.venv/bin/python wheels=$IMAGES/wheels/$1
  "$python" -m pip wheel --wheel-dir "$wheels" -qq --no-deps setuptools --requirement "$ROOT/requirements/$1.txt"
  [ "$1" != worker ] || "$ROOT/scripts/pip-torch" "$python" download --dest "$wheels"
  bud "elasticjob-$1" --volume "$wheels:/wheels:ro" --build-arg BASE=localhost/base:dev \
    --build-arg PIP_NO_INDEX=1 --build-arg PIP_FIND_LINKS=/wheels -f "$ROOT/images/$1/Dockerfile" "$ROOT"
}

# import_archive NODE NAME
import_archive() { ctr -a "$RUN/$1/containerd.sock" -n k8s.io images import "$IMAGES/$2.tar" >/dev/null; }
load_image() { on_each_node import_archive "elasticjob-$1"; }
