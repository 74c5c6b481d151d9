#!/usr/bin/env bash
# Make .venv fit for `demo` or `test`, with the CUDA extra that suits the driver. A second run does nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
purpose=$1

make_venv() {
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            "$python" -m venv --clear .venv
            return
        fi
    done
    echo "pretune needs Python 3.11 or later. Install it, or name it: make PYTHON=/path/to/python" >&2
    exit 1
}

# Prints 12 or 13, or nothing if there is no GPU that either can use.
driver_cuda() {
    .venv/bin/python - <<'PYTHON'
import contextlib, ctypes

with contextlib.suppress(OSError):
    driver, version, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) == 0 and driver.cuDriverGetVersion(ctypes.byref(version)) == 0 and version.value >= 12000:
        driver.cuDeviceGetAttribute(ctypes.byref(major), 75, 0)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, 0)
        # CUDA 13 begins at compute capability 7.5.
        print(13 if version.value >= 13000 and (major.value, minor.value) >= (7, 5) else 12)
PYTHON
}

# A CPU build saves gigabytes, if pip's find-links has one. 2.11 brings the libraries that constraints.txt pins.
default_torch() {
    if [[ -z $cuda ]] && .venv/bin/pip install --dry-run --no-index --no-deps torch==2.13.0 &>/dev/null; then
        echo torch==2.13.0
    elif [[ $cuda != 12 ]]; then
        echo torch==2.11.0
    fi
}

.venv/bin/pip --version &>/dev/null || make_venv
cuda=${CUDA-$(driver_cuda)}
wanted=$(echo "$cuda ${TORCH-default}" | cat - pyproject.toml constraints.txt scripts/environment.sh | cksum)
stamp=.venv/ready-for-$purpose
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit

extras=${cuda:+cuda$cuda,cuda$cuda-libs}
others=()
if [[ $purpose == test ]]; then
    extras=dev,onnx${extras:+,$extras}
    read -ra others <<<"${TORCH-$(default_torch)}"
    [[ -n $cuda ]] || others+=(cuda-bindings nvidia-cuda-nvrtc nvidia-cuda-runtime) # kernels compile with no GPU
fi
pins=constraints.txt
if [[ $cuda == 12 ]]; then # the pins of these two are CUDA 13's
    pins=.venv/constraints.txt
    grep -vE '^cuda-(bindings|toolkit)==' constraints.txt >$pins
fi
echo Installing "pretune${extras:+[$extras]}" "${others[@]}" into .venv
.venv/bin/pip install --quiet --constraint $pins --editable ".${extras:+[$extras]}" "${others[@]}"
.venv/bin/python -m compileall -q pretune # pip does this for all but an editable package
echo "$wanted" >"$stamp"
