//! The `vralloc` command.

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use vralloc_cli::{check, info, replay, report, run};

/// Tools for vralloc, a GPU memory allocator.
#[derive(Parser)]
#[command(name = "vralloc", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run an unmodified CUDA or HIP program with vralloc under it
    Run(run::Args),
    /// Run a trace of allocations through vralloc, and show how much memory it holds
    Replay(replay::Args),
    /// Draw a trace or a snapshot as one self-contained page
    Report(report::Args),
    /// Show the driver, the devices and the options in force
    Info,
    /// Test vralloc on this machine's GPUs, in under a minute
    ///
    /// Each check compares every byte of its blocks, and passes only with evidence that its feature
    /// really ran. They run in child processes, all GPUs at once and then the pairs. The work is the
    /// driver's copies and fills: no kernel, framework, NCCL or RDMA is tested. VRALLOC_CONF is
    /// ignored. Choose GPUs with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES.
    Check(check::Args),
}

fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    match arguments.command {
        Command::Run(args) => run::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Report(args) => report::run(args),
        Command::Info => info::run(),
        Command::Check(args) => check::run(args),
    }
}

fn main() -> ExitCode {
    run(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("vralloc: {error:#}");
        ExitCode::FAILURE
    })
}
