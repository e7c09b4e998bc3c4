name: Verify submissions
# With this event both the workflow and the verifier are the base branch's, so a pull request cannot edit its judge.
# It has no path filter, so that it can be a required check. The job has no secrets, and no workflow here uses a cache.
on:
  pull_request_target:
    types: [opened, synchronize, reopened, edited, labeled]
permissions:
  contents: read
jobs:
  verify:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          path: verifier
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          path: submission
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install "./verifier[timm,transformers]"
      - name: Verify each entry that changed
        shell: bash
        env:
          BASE: ${{ github.event.pull_request.base.sha }}
          # For entries that give a path on the submitter's machine as their data.
          DATA: ${{ vars.EPSBOARD_DATA || 'cifar10' }}
          # A label counts only in the run that a maintainer starts by adding it, so later pushes are not covered.
          RUN_CODE: ${{ (github.event.label.name == 'run-code' || github.event.label.name == 'reviewed') && '--run-code' || '' }}
          REVIEWED: ${{ github.event.label.name == 'reviewed' && '--skip-weightless' || '' }}
        run: |
          set -eo pipefail
          results=$PWD/submission/results
          needs_review() {
            if [ -z "$REVIEWED" ]; then
              printf '::error::%q %s. A maintainer can allow that with the label "reviewed".\n' "$1" "$2"
              exit 1
            fi
          }
          field() { python -c "import json, sys; print(json.load(sys.stdin.buffer)$2)" <"$1"; }
          git -C submission diff --no-renames --name-only -z "$BASE...HEAD" >paths
          : >names
          while IFS= read -r -d '' path; do
            case $path in
              results | results/*) path=${path#results/} && printf '%s\0' "${path%%/*}" >>names ;;
              *) other=$path ;;
            esac
          done <paths
          if [ ! -s names ]; then
            echo "No result has changed."
            exit 0
          fi
          [ -z "$other" ] || needs_review "$other" "changes together with results"

          sort -zu names >changed
          while IFS= read -r -d '' name; do
            entry=$results/$name
            [ "$name" != leaderboard.csv ] || continue
            if [ -L "$entry" ] || [ ! -f "$entry/entry.json" ]; then
              needs_review "$name" "is removed, or is not an entry"
              continue
            fi
            scale=$(field "$entry/entry.json" '.get("scale", "")')
            [ -z "$scale" ] || needs_review "$name" "is a row of the zoo"
            # A record that is dropped may have held the examples that lowered the figure.
            dropped=$(git -C submission diff --no-renames --diff-filter=D --name-only "$BASE...HEAD" -- "results/$name")
            [ -z "$dropped" ] || needs_review "$name" "loses files"
            data=$(field "$entry/adaptive/result.json" '["data"]["source"]')
            [[ $data =~ ^[a-z0-9-]+$ ]] || data=${DATA:-cifar10}
            # In an empty folder a data set's name cannot be taken for a path.
            (cd "$(mktemp -d)" && epsboard verify "$entry" --data "$data" ${RUN_CODE:+"$RUN_CODE"} ${REVIEWED:+"$REVIEWED"} </dev/null)
          done <changed
          epsboard export csv --results "$results" | diff - "$results/leaderboard.csv"
