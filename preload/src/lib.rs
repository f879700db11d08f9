//! The `LD_PRELOAD` interposer: serves a program's plain, pinned and stream-ordered allocations from
//! pools of `libvralloc.so.1`, and makes the driver's other answers agree with that.
//!
//! The modules are listed from the bottom up. No lock is held across a call that can wait for the
//! device or run a callback, except the one in [`capture`].

#![allow(unsafe_code)]

// The process and its libraries.
mod linker;

mod allocator;
mod options;
mod process;

// Caching, for any vendor.
mod vendor;

mod hook;

mod blocks;
mod buffer_ids;
mod capture;
mod footprint;
mod fullness;
mod hints;
mod sizes;
mod summary;

mod pool;

mod pools;

mod wait;

mod ordered;

mod queries;

mod cache;

// The ways in.
mod cuda;
mod hip;

mod dlsym;

mod adopt;

/// Reads the options before the program can change its environment or its folder.
extern "C" fn at_load() {
    linker::own_folder();
    process::start(dlsym::is_first_copy());
    summary::keep_destination();
}

extern "C" fn at_exit() {
    summary::write_if_asked(|| {
        let mut usage = pools::usage();
        ordered::add_usage(&mut usage);
        usage
    });
}

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;
