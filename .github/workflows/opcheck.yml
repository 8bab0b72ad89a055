# To use this in another project, copy it, add a step that installs that project, and replace `./` below with
# OWNER/REPOSITORY@REF of the repository that hosts opcheck.
name: opcheck
on: [push, pull_request]
permissions:
  contents: read
jobs:
  gradients:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.15"
      - uses: ./
        with:
          paths: specs
          args: --shard ${{ matrix.shard }}/2 --junit reports/junit.xml --html reports/index.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: opcheck-${{ matrix.shard }}
          path: reports
