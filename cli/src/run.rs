//! `vralloc run`: starts a program with the interposer preloaded.

use std::env;
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use vralloc::options::{Options, Origin};
use vralloc_syntax::pairs;
use vralloc_syntax::path::OutputPath;

const PRELOAD: &str = "libvralloc_preload.so";

#[derive(clap::Args)]
pub struct Args {
    /// The most freed memory to keep on a device [default: what adds at most 10% or 128 MiB to the
    /// program's peak, up to 1/75 of the device]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    cache: Option<u64>,

    /// Whether a free waits for the device, as the driver's does [default: wait]
    #[arg(long, value_parser = ["wait", "async"], ignore_case = true)]
    free: Option<String>,

    /// How blocks are backed; `pages` gives up CUDA IPC [default: bins]
    #[arg(long, value_parser = ["bins", "pages"], ignore_case = true)]
    strategy: Option<String>,

    /// Whether cudaMallocAsync and its kin are served, or passed to the driver [default: serve]
    #[arg(long = "async", value_parser = ["serve", "pass"], ignore_case = true)]
    ordered_calls: Option<String>,

    /// The most host memory to use when the GPU's runs out: a size, or a share such as 25%
    #[arg(long, value_name = "SIZE", value_parser = overflow)]
    overflow: Option<String>,

    /// Have JAX allocate through vralloc
    #[arg(long, conflicts_with = "ordered_calls")]
    jax: bool,

    /// Do not say which setting would put a framework on vralloc
    #[arg(long)]
    no_hints: bool,

    /// Write a line about each process at its exit, to standard error or at the end of FILE
    /// (%h is the host, %p the process and %r the rank)
    #[arg(long, value_name = "FILE", num_args = 0..=1, require_equals = true, value_parser = path)]
    summary: Option<Option<String>>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

fn size(text: &str) -> Result<u64> {
    let binary = parse_size::Config::new().with_binary();
    binary.parse_size(text).context("expected a size such as 2GiB")
}

/// The option, checked as the library will check it.
fn overflow(text: &str) -> Result<String> {
    let option =
        format!("overflow:{}", pairs::quote(text).context("expected a size such as 16GiB")?);
    Options::default().with(&option, Origin::Program)?;
    Ok(option)
}

/// An option's value. It is absolute, so that children that start elsewhere write to the same file.
fn path(text: &str) -> Result<String> {
    ensure!(!text.is_empty(), "the file name is empty");
    let path = OutputPath::new(text)?.absolute_text();
    let quoted = pairs::quote(&path).context("it needs quotes around it, but holds both kinds")?;
    Ok(quoted.into_owned())
}

/// Becomes the program, so its signals and its exit status are the caller's to see.
pub fn run(args: Args) -> Result<ExitCode> {
    let mut preload = find_preload()?;
    let (program, arguments) = args.command.split_first().context("no program given")?;
    let mut command = Command::new(program);
    command.args(arguments);

    let summary = args.summary.map(Option::unwrap_or_default);
    let options = [
        args.cache.map(|bytes| format!("cache:{bytes}")),
        args.free.map(|mode| format!("free:{mode}")),
        args.ordered_calls.map(|mode| format!("async:{mode}")),
        summary.map(|path| format!("summary:{path}")),
    ];
    append(&mut command, "VRALLOC_PRELOAD", ",", options);
    let strategy = args.strategy.map(|name| match name.to_lowercase().as_str() {
        // To the preload this means bins, and the library lets only this and pages overflow.
        "bins" if args.overflow.is_some() => "strategy:auto".to_owned(),
        name => format!("strategy:{name}"),
    });
    append(&mut command, "VRALLOC_CONF", ",", [strategy, args.overflow]);
    if args.jax {
        command.env("XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async");
        command.env("XLA_PYTHON_CLIENT_PREALLOCATE", "false");
    }
    command.env("VRALLOC_RUN_HINTS", if args.no_hints { "0" } else { "1" });
    if preload.as_os_str().as_bytes().contains(&b' ') {
        // A space separates the entries of LD_PRELOAD, but not those of the library path.
        append(&mut command, "LD_LIBRARY_PATH", ":", [preload.parent()]);
        preload = PRELOAD.into();
    }
    // Last, since sanitizers insist on being first.
    append(&mut command, "LD_PRELOAD", ":", [Some(preload)]);

    let error = command.exec();
    eprintln!("vralloc: cannot run {program:?}: {error}");
    // A shell's statuses.
    Ok(ExitCode::from(match error.kind() {
        ErrorKind::NotFound => 127,
        _ => 126,
    }))
}

/// Adds `items` after those that `variable` has already.
fn append<Item: Into<OsString>>(
    command: &mut Command,
    variable: &str,
    separator: &str,
    items: impl IntoIterator<Item = Option<Item>>,
) {
    let mut all = Vec::from_iter(env::var_os(variable).filter(|value| !value.is_empty()));
    all.extend(items.into_iter().flatten().map(Into::into));
    if !all.is_empty() {
        command.env(variable, all.join(separator.as_ref()));
    }
}

fn find_preload() -> Result<PathBuf> {
    let own = env::current_exe().context("cannot find the vralloc command's own file")?;
    let own_folder = own.parent().unwrap_or(&own);
    let prefix = own_folder.parent().unwrap_or(own_folder);
    let multiarch = format!("lib/{}-linux-gnu", env::consts::ARCH);
    let mut folders = vec![own_folder.to_owned()];
    folders.extend(["lib", "lib64", &multiarch].map(|name| prefix.join(name)));

    let mut files = folders.iter().map(|folder| folder.join(PRELOAD));
    let file = (files.find(|file| file.is_file()))
        .with_context(|| format!("{PRELOAD} is in none of {folders:?}"))?;
    ensure!(
        !file.as_os_str().as_bytes().contains(&b':'),
        "LD_PRELOAD cannot name {file:?}, whose path has a colon: move vralloc"
    );
    Ok(file)
}
