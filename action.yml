name: epsboard check
description: Fail when a model is less robust than its baseline, or hides its gradients.
inputs:
  model:
    description: An architecture, FILE.py:factory, or any other model that `epsboard check` takes.
    required: true
  baseline:
    description: A folder that `epsboard evaluate --out` wrote.
    required: true
  weights:
    description: A file, a URL or hf:OWNER/REPO.
  data:
    description: The baseline's data, if it is no longer where the baseline found it.
  arguments:
    description: Further options, separated by spaces or on several lines.
  trust-baseline:
    description: Judge a pull request that changes the baseline by its own copy, and not by the base branch's.
    default: "false"
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        rm -f epsboard-junit.xml
        python -m pip install "$GITHUB_ACTION_PATH"
    - shell: bash
      # Inputs pass through the environment, so that they stay text.
      env:
        MODEL: ${{ inputs.model }}
        BASELINE: ${{ inputs.baseline }}
        WEIGHTS: ${{ inputs.weights }}
        DATA: ${{ inputs.data }}
        ARGUMENTS: ${{ inputs.arguments }}
        BASE: ${{ inputs.trust-baseline != 'true' && github.event.pull_request.base.sha || '' }}
      run: |
        : "${MODEL:?the model input is empty}" "${BASELINE:?the baseline input is empty}"
        IFS=$' \t\r\n' read -rd '' -a further <<<"${ARGUMENTS//\\$'\n'/ }" || true # it reads to the end, and so returns 1

        # A pull request is not judged by a baseline that it has changed.
        if [ -n "$BASE" ] && git -C "$BASELINE" ls-files --error-unmatch result.json >/dev/null 2>&1; then
          git -C "$BASELINE" cat-file -e "$BASE" 2>/dev/null || git -C "$BASELINE" fetch --quiet --depth 1 origin "$BASE"
          changed=$(git -C "$BASELINE" diff --name-only "$BASE" HEAD -- .)
          accepted=$(git -C "$BASELINE" ls-tree "$BASE" result.json)
          if [ -n "$changed" ] && [ -n "$accepted" ]; then
            echo "::notice::This pull request changes the baseline, so the base branch's is used."
            copy=$(mktemp -d)
            git -C "$BASELINE" archive "$BASE" | tar -x -C "$copy"
            BASELINE=$copy
          fi
        fi

        summary=$(mktemp)
        trap 'cat "$summary" >>"$GITHUB_STEP_SUMMARY"' EXIT
        epsboard check "$MODEL" --baseline "$BASELINE" ${WEIGHTS:+--weights "$WEIGHTS"} ${DATA:+--data "$DATA"} \
          --markdown "$summary" --junit epsboard-junit.xml "${further[@]}"
        if grep -q '^## Robustness check did not finish' "$summary"; then
          echo "::error::The check ended without a verdict."
          exit 2
        fi
