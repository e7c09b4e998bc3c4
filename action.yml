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
    description: Further options, separated by spaces.
runs:
  using: composite
  steps:
    - shell: bash
      run: python -m pip install "$GITHUB_ACTION_PATH"
    - shell: bash
      # Inputs pass through the environment, so that they stay text.
      env:
        MODEL: ${{ inputs.model }}
        BASELINE: ${{ inputs.baseline }}
        WEIGHTS: ${{ inputs.weights }}
        DATA: ${{ inputs.data }}
        ARGUMENTS: ${{ inputs.arguments }}
      run: |
        read -ra further <<<"$ARGUMENTS"
        summary=$(mktemp)
        trap 'cat "$summary" >>"$GITHUB_STEP_SUMMARY"' EXIT
        epsboard check "$MODEL" --baseline "$BASELINE" ${WEIGHTS:+--weights "$WEIGHTS"} ${DATA:+--data "$DATA"} \
          --markdown "$summary" --junit epsboard-junit.xml "${further[@]}"
