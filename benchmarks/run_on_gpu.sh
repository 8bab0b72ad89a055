#!/usr/bin/env bash
# Run the GPU tests, score the GPU cases, and time opcheck. Needs an NVIDIA GPU, and nvcc on PATH.
set -u
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false
python3 -c 'import jax; print(jax.devices("gpu"))' || exit

status=0
python3 -m pytest -q -m gpu & pytest_pid=$!
python3 benchmarks/accuracy.py gpu || status=1
wait "$pytest_pid" || status=1
python3 benchmarks/speed.py --device gpu --repeats 1 default same-work large || status=1
exit "$status"
