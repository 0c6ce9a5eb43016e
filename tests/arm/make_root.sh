#!/bin/sh
# Unpack Debian's arm64 Python, and the wheels that the kernels need, into a folder.
# apt keeps its lists in there too, so this needs no root and changes nothing on the system.
# Usage: make_root.sh FOLDER PYTHON
set -eu
mkdir -p "$1/apt/lists/partial" "$1/apt/archives/partial"
root=$(cd "$1" && pwd)
python=$2

apt_for_arm() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 \
        -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" \
        -o Dir::Cache="$root/apt" -o Debug::NoLocking=true "$@"
}
: > "$root/apt/status"
apt_for_arm update
apt_for_arm install --yes --download-only --no-install-recommends python3 libstdc++6 libgomp1
for package in "$root"/apt/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
done
# Newer releases have all libraries under /usr.
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"

version=$(readlink "$root/usr/bin/python3")
set -- --quiet --only-binary :all: --python-version "${version#python}" \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
"$python" -m pip download "$@" --dest "$root/wheels" numba
"$python" -m pip install "$@" --no-index --find-links "$root/wheels" --upgrade \
    --no-warn-conflicts --target "$root/packages" numba
rm -r "$root/apt" "$root/wheels"
