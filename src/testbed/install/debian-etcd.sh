#!/bin/sh
# Unpacks Debian 13's etcd 3.5 as $1/bin/etcd, from the mirror that this system uses. It needs no root.
# apt gets lists of its own, so the system's stay as they are, and no service is installed.
set -eu
mkdir -p "$1/apt/lists/partial" "$1/bin"
cd "$1/apt"
# shellcheck disable=SC2016 # apt expands it
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Component: main' | grep -m 1 '/debian/$')
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >sources.list
cat >config <<END
Dir::Etc::SourceList "$PWD/sources.list";
Dir::Etc::SourceParts "-";
Dir::State::Lists "$PWD/lists";
Dir::Cache "$PWD";
END
export APT_CONFIG="$PWD/config"
apt-get update -qq
apt-get download -qq etcd-server
dpkg-deb --extract ./*.deb package
# An older system's C library may not be able to run it.
package/usr/bin/etcd --version >/dev/null
mv package/usr/bin/etcd ../bin/
cd ..
rm -r apt
