//! A copy of this command that answers requests, and that may crash or hang.
//!
//! Requests and answers are lines of JSON. Answers share a pipe with whatever else the child
//! prints, so that the last words of a crash can be quoted.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What an answer's line begins with.
const MARK: &str = "vralloc-answer ";
/// How long a child is given to exit. One that is stuck in the kernel cannot even be killed.
const EXIT_TIME: Duration = Duration::from_secs(1);

pub struct Child {
    process: process::Child,
    lines: Receiver<String>,
}

impl Child {
    /// The child is killed when the calling thread ends.
    pub fn start() -> Result<Child> {
        let start = || {
            let (reader, writer) = io::pipe()?;
            let process = Command::new(env::current_exe()?)
                .args(["check", "--as-child"])
                // A backtrace would bury the message of a panic.
                .env("RUST_BACKTRACE", "0")
                .stdin(Stdio::piped())
                .stdout(writer.try_clone()?)
                .stderr(writer)
                .spawn()?;
            let (sender, lines) = mpsc::channel();
            thread::Builder::new().spawn(move || {
                let mut lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
                lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
            })?;
            io::Result::Ok(Child { process, lines })
        };
        start().context("cannot start a child process")
    }

    /// After an error the child is of no more use.
    pub fn ask<Answer: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        limit: Duration,
    ) -> Result<Answer> {
        let (asked, request) = (Instant::now(), serde_json::to_string(request)?);
        // If the child has died, the end of its output says more than this error would.
        let _ = writeln!(self.process.stdin.as_ref().context("it has no input")?, "{request}");
        let mut last_words = String::new();
        loop {
            // A child that keeps printing must run out of time too.
            let left = limit.checked_sub(asked.elapsed()).ok_or(RecvTimeoutError::Timeout);
            match left.and_then(|left| self.lines.recv_timeout(left)) {
                Ok(line) => match line.strip_prefix(MARK) {
                    Some(answer) => return Ok(serde_json::from_str(answer)?),
                    None if line.trim().is_empty() || line.contains("RUST_BACKTRACE") => {}
                    None => last_words = format!(", after saying: {line:.300}"),
                },
                Err(RecvTimeoutError::Timeout) => {
                    let _ = self.process.kill();
                    bail!("it gave no answer in {:.0} s{last_words}", limit.as_secs_f32());
                }
                Err(RecvTimeoutError::Disconnected) => match self.await_exit() {
                    Some(status) => bail!("its process ended with {status}{last_words}"),
                    None => bail!("its process ended{last_words}"),
                },
            }
        }
    }

    fn await_exit(&mut self) -> Option<ExitStatus> {
        let started = Instant::now();
        loop {
            match self.process.try_wait() {
                Ok(None) if started.elapsed() < EXIT_TIME => thread::sleep(EXIT_TIME / 200),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // The end of its input tells it to exit.
        self.process.stdin = None;
        if self.await_exit().is_none() {
            let _ = self.process.kill();
            self.await_exit();
        }
    }
}

/// The child's side: answers each request with the JSON that `answer` gives, until its input ends.
pub fn serve<Request: DeserializeOwned>(
    mut answer: impl FnMut(Request) -> serde_json::Result<String>,
) -> Result<()> {
    // A child that hangs would never see the end of its input. Checks work without this too.
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    for line in io::stdin().lines() {
        let answer = answer(serde_json::from_str(&line?)?)?;
        // The driver may have left a line of its own unfinished.
        io::stdout().write_all(format!("\n{MARK}{answer}\n").as_bytes())?;
    }
    Ok(())
}
