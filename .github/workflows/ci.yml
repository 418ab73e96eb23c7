name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run packages lint build configs migrations modules

  tests:
    name: PostgreSQL ${{ matrix.postgres }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        postgres: [14, 15, 16, 17, 18]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run packages
      - run: scripts/test-postgres ${{ matrix.postgres }} -race

  demo:
    name: The demo's page, and its upgrade from 0.1.0
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # The upgrade starts from a demo built at an earlier commit.
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
      - uses: mamba-org/setup-micromamba@v2
      - run: |
          bin=$(scripts/conda-bin postgresql=18)
          echo "PGLIMIT_POSTGRES_BIN=$bin" >> "$GITHUB_ENV"
      # Ubuntu's AppArmor denies Chromium the user namespaces that its sandbox needs.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: go test -tags browser ./cmd/demo -run TestPage
      - run: go test ./integration -run TestDemoUpgrades -long

  container:
    name: PostgreSQL in a container
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      PGLIMIT_TEST_POSTGRES_IMAGE: postgres:18-alpine
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-go@v6
        with:
          go-version-file: go.mod
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run packages
      # For psql, pg_dump and the servers that tests crash. PGLIMIT_POSTGRES_BIN would replace the container.
      - run: scripts/conda-bin postgresql=18 >> "$GITHUB_PATH"
      - run: go test ./integration -count=1 -timeout 25m
      - name: Check that the tests pulled the image, and did not fall back to a local server
        run: docker image inspect --format '{{.Id}}' "$PGLIMIT_TEST_POSTGRES_IMAGE"

  compose:
    name: docker compose up
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    env:
      PROFILE: tiered
    steps:
      - uses: actions/checkout@v5
      - run: docker compose up --build --detach
      - run: scripts/check-demos http://127.0.0.1:8080 http://127.0.0.1:8081 docker compose exec -T postgres psql -U postgres
      - if: ${{ !cancelled() }}
        run: docker compose logs
