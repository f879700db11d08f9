//! Gives the shared library its SONAME, and makes that name resolve in the build folder.

use std::{env, os::unix::fs::symlink, path::PathBuf};

const SONAME: &str = "libvralloc.so.1";

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,{SONAME}");
    // `dlclose` must not unload the bookkeeping of live blocks.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // One exported function that calls another must reach this copy of the library, not an earlier one.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if let Some(profile_dir) = out_dir.ancestors().nth(3) {
        for dir in [profile_dir, &profile_dir.join("deps")] {
            // It fails only where the link exists already.
            let _ = symlink("libvralloc.so", dir.join(SONAME));
        }
    }
}
