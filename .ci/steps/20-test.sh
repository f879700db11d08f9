# The README's test command.
cargo test --workspace

# The runner of the GPU tests, with shell commands for tests.
python3 -m unittest discover -s tests/gpu

# It ignores the test of a full disk, which only some machines let a user mount.
if unshare --map-root-user --mount mount -t tmpfs none /tmp 2>/dev/null; then
    cargo test --workspace --test diagnostics -- --ignored a_full_disk
else
    echo "The test of a full disk stays ignored: a tmpfs cannot be mounted here."
fi
