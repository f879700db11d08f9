#!/usr/bin/env bash
# Runs the tests that need a GPU on what build.sh has left in build/gpu. See --help.
exec python3 -B -u "$(dirname "$0")/main.py" "$@"
