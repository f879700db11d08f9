#!/usr/bin/env bash
# Each way of installing the library, then the C++ headers and the examples against an install.
tests/packaging/check.sh
tests/cpp/run.sh build/prefix
