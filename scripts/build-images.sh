#!/bin/sh
# Builds the images remask-cpu and remask-load: build-images.sh docker|buildah
#
# With buildah it needs root and debootstrap, but no daemon and no registry: a minimal Debian 12
# with Debian's Python 3.11 stands in for the base image, which is Debian 12 with Python 3.11 too.
set -eu
cd "$(dirname "$0")/.."
base=localhost/remask-base
certificates=/etc/ssl/certs/ca-certificates.crt

make_base() {
    container=$(buildah from scratch)
    root=$(buildah mount "$container")
    chmod 755 "$root"
    debootstrap --variant=minbase \
        --include=ca-certificates,libpython3.11,python3-venv,python-is-python3 bookworm "$root"
    rm "$root"/var/cache/apt/archives/*.deb
    # So that downloads also work behind a proxy whose certificate this machine trusts.
    cp $certificates "$root$certificates"
    buildah config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin --env LANG=C.UTF-8 \
        --env PIP_CERT=$certificates --env SSL_CERT_FILE=$certificates "$container"
    buildah commit --quiet --rm --format docker "$container" $base
}

case $1 in
docker) build="docker build" ;;
buildah)
    buildah images $base >/dev/null 2>&1 || make_base
    build="buildah bud --isolation chroot --pull-never --format docker --build-arg PYTHON_IMAGE=$base"
    ;;
*) echo "build-images.sh: $1 is not docker or buildah" >&2 && exit 2 ;;
esac
for target in cpu load; do
    $build --file build/Dockerfile --target $target --tag remask-$target .
done
