//! The text of the report.

use std::time::Duration;
use std::{env, fs};

use super::outcome::Outcome;
use super::plan::{Check, Subject};

/// What can be told without loading a driver.
pub fn versions() -> Vec<String> {
    let read = |path: &str| fs::read_to_string(path).ok().map(|text| text.trim().to_owned());
    let kernel = read("/proc/sys/kernel/osrelease").unwrap_or_default();
    let mut system = format!("System: Linux {kernel}, {}", env::consts::ARCH);
    for module in ["nvidia", "amdgpu"] {
        if let Some(version) = read(&format!("/sys/module/{module}/version")) {
            system += &format!(", {module} {version}");
        }
    }
    vec![format!("vralloc {}", env!("CARGO_PKG_VERSION")), String::new(), system]
}

/// A line for each check and the verdict, and whether that is a pass.
pub fn results(results: &[(Check, Outcome)], elapsed: Duration) -> (Vec<String>, bool) {
    let mut lines = vec![String::new(), "Result\tDevice\tCheck\tStrategy\tDetail".to_owned()];
    let (mut passed, mut skipped, mut failed, mut not_run) = (0, 0, 0, 0);
    for (check, outcome) in results {
        let (word, count) = match outcome {
            Outcome::Passed(_) => ("ok", &mut passed),
            Outcome::Skipped(_) => ("skipped", &mut skipped),
            Outcome::Failed(_) => ("FAILED", &mut failed),
            Outcome::NotRun(_) => ("not run", &mut not_run),
        };
        *count += 1;
        lines.push(format!("{word}\t{}\t{outcome}", cells(*check)));
    }
    let has_passed = passed > 0 && failed + not_run == 0;
    let verdict = match has_passed {
        true => "PASSED",
        false if failed > 0 => "FAILED",
        false => "INCOMPLETE",
    };
    let counts = format!("{passed} ok, {skipped} skipped, {failed} failed, {not_run} not run");
    let seconds = elapsed.as_secs_f32();
    lines.extend([String::new(), format!("{verdict}: {counts}, in {seconds:.1} s")]);
    if failed > 0 {
        lines.push("Please put all of this output in a bug report.".to_owned());
    }
    (lines, has_passed)
}

fn cells(check: Check) -> String {
    let mut devices = format!("gpu:{}", check.gpu());
    let name = match check.subject() {
        Subject::Moves => "moves",
        Subject::Streams => "streams",
        Subject::Graphs => "graphs",
        Subject::Sleep => "sleep",
        Subject::Overflow => "overflow",
        Subject::Sharing => "sharing",
        Subject::Peers(other) => {
            devices += &format!(",{other}");
            "peers"
        }
    };
    format!("{devices}\t{name}\t{}", check.strategy().name())
}
