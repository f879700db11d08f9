#!/usr/bin/env bash
# Usage: sanitizer.sh LIBRARY_FOLDER
# Runs faults.cu under compute-sanitizer, and fails unless it finds exactly the mistakes there.
set -euo pipefail
library=$(realpath "${1:?usage: sanitizer.sh LIBRARY_FOLDER}")
here=$(dirname "$0")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
nvcc -arch=native -lineinfo -I"$here/../../include" "$here/faults.cu" -L"$library" -lvralloc -o "$work/faults"

# expect OPTIONS KERNEL...
expect() {
    local report found
    report=$(VRALLOC_CONF=$1 LD_LIBRARY_PATH=$library:${LD_LIBRARY_PATH:-} \
        compute-sanitizer --destroy-on-device-error kernel --show-backtrace device "$work/faults" 2>&1) || true
    found=$(grep -oP '\bat \Kbad_\w+' <<<"$report" | xargs) || true
    echo "== $1"
    echo "$report"
    if [[ $found == "${*:2}" && $report == *"ERROR SUMMARY: $(($# - 1)) error"* && $report != *failed:* ]]; then
        ((++passed))
    else
        echo "FAILED   $1: expected [${*:2}], found [$found]"
        ((++failed))
    fi
}

passed=0 failed=0
mistakes=(bad_overrun bad_overrun_of_a_round_size bad_use_after_free)
expect sanitizer:false
expect sanitizer:true "${mistakes[@]}"
expect sanitizer:true,strategy:bins,poison:true "${mistakes[@]}"
echo "$passed passed, 0 skipped, $failed failed"
((failed == 0))
