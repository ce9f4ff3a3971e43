name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yml

  package:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: pipx run --spec build pyproject-build # plain `pipx run build` fails where uv is installed
      - name: Check that the tag is the package's version
        run: test -f "dist/solace_agent_mesh_langgraph-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist

  image:
    needs: [test, package]
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    permissions:
      contents: read
      packages: write
      id-token: write # the workflow's identity signs, so there is no key to keep
    steps:
      - uses: actions/checkout@v5
      - uses: docker/setup-qemu-action@v4
      - uses: docker/setup-buildx-action@v4
      - uses: sigstore/cosign-installer@v4.1.2
      - uses: docker/login-action@v4
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Build, push with SBOM and provenance, and sign
        run: |
          export REPOSITORY="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/solace-agent-mesh-langgraph"
          export VERSION="${GITHUB_REF_NAME#v}" REVISION="$GITHUB_SHA"
          export SOURCE="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          docker buildx bake --push --metadata-file built.json release
          digests=$(jq --exit-status --raw-output '.[] | objects | ."containerimage.digest" // empty' built.json)
          for digest in $digests; do
            cosign sign --yes --recursive "$REPOSITORY@$digest"
          done

  chart:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
      packages: write
      id-token: write
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v5
      - uses: sigstore/cosign-installer@v4.1.2
      - uses: docker/login-action@v4 # Helm and cosign both read Docker's logins
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - name: Package, push and sign
        shell: bash # with pipefail
        run: |
          charts="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
          # Python's 1.3.0rc1 is Helm's 1.3.0-rc1.
          version=$(sed -E 's/\.?([a-z].*)/-\1/' <<<"${GITHUB_REF_NAME#v}")
          helm package chart --version "$version" --destination dist
          helm push dist/*.tgz "oci://$charts" 2>&1 | tee pushed
          digest=$(grep --only-matching 'sha256:[0-9a-f]*' pushed)
          cosign sign --yes "$charts/solace-agent-mesh-langgraph@$digest"

  release:
    needs: [image, chart]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: |
          [[ $GITHUB_REF_NAME =~ ^v[0-9.]+$ ]] && early=false || early=true
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes --prerelease="$early"
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
