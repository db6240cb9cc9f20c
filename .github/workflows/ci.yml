name: CI
on: [push, pull_request]
jobs:
  linux:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm  # Debian, whose Chromium .ci/run installs
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
  # This job has not yet been run. It would be the first time that Apple's compiler sees the kernels.
  macos:
    runs-on: macos-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install -e ".[cpu,dev]"
      - run: pytest
      - if: ${{ !cancelled() }}
        shell: bash
        run: kiln doctor 2>&1 | tee doctor.md
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: doctor
          path: doctor.md
