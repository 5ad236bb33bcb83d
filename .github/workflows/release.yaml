# A tag such as v0.2.0 publishes the image and the chart to this repository's packages, once the tests have passed.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  e2e:
    uses: ./.github/workflows/e2e.yaml

  image:
    needs: [test, e2e]
    permissions: { contents: read, packages: write }
    strategy:
      matrix:
        include:
          - { arch: amd64, runner: ubuntu-24.04 }
          - { arch: arm64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag, the crate and the chart name one version
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" Cargo.toml
          grep -Fx "version: $version" charts/dogwatch/Chart.yaml
          grep -Fx "appVersion: $version" charts/dogwatch/Chart.yaml
      - name: Build, try and push
        env:
          TOKEN: ${{ github.token }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH
          rustup default 1.95
          image/build.py --tag "$image" --source "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          docker load --input target/image/dogwatch.tar
          docker run --rm "$image" --version
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"

  chart:
    needs: image
    permissions: { contents: read, packages: write }
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - name: Join the architectures under one tag, and push a chart that points to it
        env:
          TOKEN: ${{ github.token }}
        run: |
          repository=ghcr.io/${GITHUB_REPOSITORY,,}
          version=${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker buildx imagetools create --tag "$repository:$version" \
            "$repository:$version-amd64" "$repository:$version-arm64"
          sed -i "s|repository: localhost/dogwatch$|repository: $repository|" charts/dogwatch/values.yaml
          helm template charts/dogwatch | grep -F "$repository:$version"
          helm package charts/dogwatch
          helm push "dogwatch-$version.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
