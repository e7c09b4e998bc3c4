name: Verify submissions
on:
  pull_request:
    paths: ["results/**"]
    types: [opened, synchronize, reopened, labeled]
permissions:
  contents: read
jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      # The verifier comes from the base branch, so that a pull request cannot change its own judge.
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: verifier
      - uses: actions/checkout@v4
        with:
          path: submission
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "./verifier[timm]"
      - name: Verify each entry that changed
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
          # Only in the run that a maintainer starts by adding the label, so that later pushes are not covered.
          RUN_CODE: ${{ github.event.label.name == 'run-code' && '--run-code' || '' }}
        run: |
          git -C submission diff --name-only -z "$BASE...HEAD" -- results ':!results/_studies' | cut -z -d/ -f2 | sort -zu >changed
          while IFS= read -r -d '' name; do
            if [ -d "submission/results/$name" ]; then
              epsboard verify "submission/results/$name" --data cifar10 ${RUN_CODE:+"$RUN_CODE"}
            fi
          done <changed
