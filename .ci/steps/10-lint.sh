#!/usr/bin/env bash
# Formatting, lints and types.
source .ci/lib.sh
tools=$(venv lint ruff==0.17.8 mypy==2.5.0)
apt_install shellcheck

cargo fmt --all --check
cargo clippy --locked --workspace --all-targets -- -D warnings

git ls-files -z .ci/run '*.sh' | xargs -0 shellcheck --shell=bash --external-sources --severity=warning
git ls-files -z README.md docs/{cpp,frameworks}.md | xargs -0 python3 .ci/check_examples.py

"$tools/bin/ruff" check .
"$tools/bin/ruff" format --check .

"$tools/bin/mypy" --strict tests/gpu

# The frameworks that the package plugs into are optional, and too large to install for this.
mapfile -t sources < <(git ls-files python/vralloc python/src | grep '\.py$')
if ((${#sources[@]})); then
    "$tools/bin/mypy" --config-file python/pyproject.toml --ignore-missing-imports "${sources[@]}"
fi
