#!/usr/bin/env bash
# Prints the krew manifest of a release, whose archives are FOLDER/sluice-OS-ARCH.tar.gz.
set -euo pipefail
shopt -s failglob
usage='usage: krew.sh REPOSITORY_URL TAG FOLDER'
repository=${1:?$usage} tag=${2:?$usage} folder=${3:?$usage}

cat <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: sluice
spec:
  version: $tag
  homepage: $repository
  shortDescription: Expire and move objects on S3-compatible stores
  description: |
    Shows the Sluice operator's pools, policies and moves, previews what a
    policy would expire, answers blockers, and verifies a move's copies.
  platforms:
END
for archive in "$folder"/sluice-*-*.tar.gz; do
  IFS=-. read -r _ os arch _ <<<"${archive##*/}"
  sum=$(sha256sum <"$archive")
  cat <<END
  - selector:
      matchLabels: {os: $os, arch: $arch}
    uri: $repository/releases/download/$tag/${archive##*/}
    sha256: "${sum%% *}"
    bin: sluice
END
done
