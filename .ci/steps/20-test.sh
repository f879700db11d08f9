# The README's test command.
cargo test --workspace

# It ignores the test of a full disk, which only some machines let a user mount.
if unshare --map-root-user --mount mount -t tmpfs none /tmp 2>/dev/null; then
    cargo test --workspace --test diagnostics -- --ignored a_full_disk
else
    echo "The test of a full disk stays ignored: a tmpfs cannot be mounted here."
fi
