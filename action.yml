name: opcheck
description: Check custom JAX gradients, and annotate the ops that fail
inputs:
  paths:
    description: Spec files or directories, one per line
    default: specs
  args:
    description: More options for `opcheck run`, separated by spaces
    default: ""
  extra:
    description: The extra to install opcheck with, such as cuda
    default: ""
runs:
  using: composite
  steps:
    - name: Install opcheck in the environment of the project
      shell: bash
      env:
        EXTRA: ${{ inputs.extra }}
      run: python -m pip install "$GITHUB_ACTION_PATH${EXTRA:+[$EXTRA]}"
    - name: Check the specs
      shell: bash
      env:
        PATHS: ${{ inputs.paths }}
        ARGS: ${{ inputs.args }}
      run: |
        paths=()
        while IFS= read -r path; do [ -z "$path" ] || paths+=("$path"); done <<< "$PATHS"
        read -ra args <<< "${ARGS//$'\n'/ }"
        python -m opcheck run "${args[@]}" -- "${paths[@]}"
