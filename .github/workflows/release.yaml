# CONTRIBUTING.md lists the settings that the repository needs.
name: release

on:
  push:
    tags: ["v[0-9]*"]

permissions: {}

env:
  REGISTRY: ${{ vars.REGISTRY }}

jobs:
  test:
    permissions:
      contents: read
    uses: ./.github/workflows/test.yaml

  # Apart from the jobs that publish, so that no build dependency runs with their rights.
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - id: check
        name: Check the tag and the settings
        run: |
          : "${REGISTRY:?set this repository variable to HOST/OWNER}"
          version=$(python3 -c 'import picker; print(picker.__version__)')
          if [ "$GITHUB_REF_NAME" != "v$version" ]; then
            echo "The tag is $GITHUB_REF_NAME, but the package is $version" >&2
            exit 1
          fi
      - name: Build the wheel and the source archive
        run: |
          make .venv/.dev
          .venv/bin/python -m build --no-isolation --outdir dist/python
      - id: chart
        name: Package the chart, naming the published image
        run: |
          sed -i "s|^  repository: kv-picker$|  repository: $REGISTRY/kv-picker|" charts/picker/values.yaml
          helm package charts/picker --destination dist/chart
      - uses: actions/upload-artifact@v6
        with:
          name: dist
          path: dist
          if-no-files-found: error

  image:
    needs: [test, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Build and push for amd64 and arm64
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          docker login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_TOKEN"
          docker buildx build --push --file deploy/Dockerfile --platform linux/amd64,linux/arm64 \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" \
            --tag "$REGISTRY/kv-picker:${GITHUB_REF_NAME#v}" .

  chart:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      packages: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
          path: dist
      - name: Push the chart
        env:
          REGISTRY_USER: ${{ vars.REGISTRY_USER || github.actor }}
          REGISTRY_TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          helm registry login "${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_TOKEN"
          helm push "dist/chart/picker-${GITHUB_REF_NAME#v}.tgz" "oci://$REGISTRY/charts"

  # Last, since PyPI never takes a version twice.
  wheel:
    needs: chart
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          packages-dir: dist/python
