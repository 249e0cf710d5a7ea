# A tag such as v0.1.0 publishes both images and the chart, each with a provenance statement.
name: Release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions: {}

env:
  REGISTRY: ghcr.io

defaults:
  run:
    shell: bash  # With this, a pipe fails if any of its commands does.

# Actions are pinned to a commit, since the jobs that run them may publish.
jobs:
  version:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@fbc6f3992d24b796d5a048ff273f7fcc4a7b6c09  # v5.1.0
        with:
          persist-credentials: false
      # A test checks that the chart and the package have the same version.
      - name: Check the tag
        run: |
          version=$(sed -n 's/^appVersion: //p' charts/lorakeet/Chart.yaml)
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "::error::The tag is $GITHUB_REF_NAME, and Chart.yaml has the version $version."
            exit 1
          fi

  test:
    needs: version
    permissions:
      contents: read
    uses: ./.github/workflows/ci.yaml

  image:
    needs: test
    runs-on: ubuntu-latest
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
      id-token: write  # For the certificate that signs the statement.
      attestations: write
    strategy:
      matrix:
        include:
          - {target: slim, name: lorakeet}
          - {target: agent, name: lorakeet-agent}
    env:
      TARGET: ${{ matrix.target }}
      NAME: ${{ matrix.name }}
    steps:
      - uses: actions/checkout@fbc6f3992d24b796d5a048ff273f7fcc4a7b6c09  # v5.1.0
        with:
          persist-credentials: false
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build the image
        run: >-
          docker build --target "$TARGET" --tag image
          --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          --label "org.opencontainers.image.revision=$GITHUB_SHA" .
      - name: Push the image
        id: push
        env:
          TOKEN: ${{ github.token }}
        run: |
          name=$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}/$NAME
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker tag image "$name:${GITHUB_REF_NAME#v}"
          docker push "$name:${GITHUB_REF_NAME#v}" | tee "$RUNNER_TEMP/pushed"
          digest=$(grep -oP 'digest: \Ksha256:\w+' "$RUNNER_TEMP/pushed")
          printf 'name=%s\ndigest=%s\n' "$name" "$digest" >>"$GITHUB_OUTPUT"
      - uses: actions/attest@1e69f48acb82d1966a394da916b4c1698aa569d6  # v4.2.2
        with:
          subject-name: ${{ steps.push.outputs.name }}
          subject-digest: ${{ steps.push.outputs.digest }}
          push-to-registry: true
          create-storage-record: false

  # It comes last, so that no published chart names an image that is missing.
  chart:
    needs: image
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
      packages: write
      id-token: write
      attestations: write
    steps:
      - uses: actions/checkout@fbc6f3992d24b796d5a048ff273f7fcc4a7b6c09  # v5.1.0
        with:
          persist-credentials: false
      - uses: azure/setup-helm@9bc31f4ebc9c6b171d7bfbaa5d006ae7abdb4310  # v5.0.1
        with:
          version: v4.2.0
      # A digest in the defaults would override a user's own tag, so only the repositories are set.
      - name: Package the chart
        run: |
          sed -Ei "s#^( +repository: )(lorakeet(-agent)?)\$#\1$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}/\2#" \
            charts/lorakeet/values.yaml
          helm package charts/lorakeet
      - name: Push the chart
        id: push
        env:
          TOKEN: ${{ github.token }}
        run: |
          charts=$REGISTRY/${GITHUB_REPOSITORY_OWNER,,}/charts
          helm registry login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          # The next step pushes with Docker's credentials.
          docker login "$REGISTRY" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm push "lorakeet-${GITHUB_REF_NAME#v}.tgz" "oci://$charts" 2>&1 | tee "$RUNNER_TEMP/pushed"
          digest=$(grep -oP '^Digest: \Ksha256:\w+' "$RUNNER_TEMP/pushed")
          printf 'name=%s\ndigest=%s\n' "$charts/lorakeet" "$digest" >>"$GITHUB_OUTPUT"
      - uses: actions/attest@1e69f48acb82d1966a394da916b4c1698aa569d6  # v4.2.2
        with:
          subject-name: ${{ steps.push.outputs.name }}
          subject-digest: ${{ steps.push.outputs.digest }}
          push-to-registry: true
          create-storage-record: false
